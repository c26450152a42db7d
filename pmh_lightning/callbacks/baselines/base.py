import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Generator, Tensor

from pmh_lightning._engine import (
    DryRun,
    Interceptor,
    Observations,
    Plan,
    StepCallback,
    loss_of,
    require_sites_outside_checkpoints,
    with_loss,
)
from pmh_lightning.callbacks.step_log import StepLog
from pmh_lightning.errors import PMHError, PMHWarning
from pmh_lightning.randomness import generator_for

#: The user's step, with its arguments bound.
Step = Callable[[], Any]


class Baseline(StepCallback):
    """The base class of the methods that a study can train beside PMH, each as one of its arms.

    Subclass it as you would any Lightning callback, or subclass ``FeaturePenalty`` to add a term to the loss. Each run
    of a study gets a shallow copy, so make whatever changes during training in ``on_fit_start``. Its public attributes
    are its settings: a study records them, and a search tunes the one named ``weight``.

    Args:
        encoder: The dotted name of the submodule or method that makes the features. By default it is the first
            submodule with parameters that ``training_step`` calls.
        layers: The dotted names or globs of the submodules whose outputs are the features. By default, the features are
            what enters the task head.
        inject: The place where the input is changed: the name of a submodule, for its output, or ``"input:NAME"`` for
            one of the encoder's inputs. By default it is the input of measurements, or the embedding of token ids.

    Example:
        >>> class FrozenHead(Baseline):
        ...     def on_fit_start(self, trainer, pl_module):
        ...         pl_module.head.requires_grad_(False)
        >>> baselines = {"frozen_head": FrozenHead()}  # to pass to a study
    """

    def __init__(
        self, encoder: str | None = None, layers: str | Sequence[str] | None = None, inject: str | None = None
    ) -> None:
        super().__init__()
        self._names = encoder, layers, inject

    def _within(self, *names: Any) -> Self:
        """A copy for one run, which takes the study's encoder, layers and inject where it has none of its own."""
        run = copy.copy(self)
        run._names = tuple(theirs if own is None else own for own, theirs in zip(self._names, names, strict=True))  # type: ignore[assignment]
        return run


class TrainingBaseline(Baseline, ABC):
    """Changes each training step, and logs what it adds to the loss as ``NAME/penalty``."""

    _log_name: str

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        super().setup(trainer, pl_module, stage)
        if not pl_module.automatic_optimization:
            raise PMHError(
                f"{type(self).__name__} changes the loss that `training_step` returns, and under manual optimisation "
                "there is none. Use automatic optimisation."
            )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._interceptor = Interceptor(pl_module, self._names, self._approve, needs_gradient=True)
        self._log, self._seed = StepLog(), torch.initial_seed()
        self._total: Tensor | None = None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._penalty: Tensor | None = None
        dry_run = DryRun(trainer, self._interceptor, batch, batch_idx)
        self._wrap_step(trainer, "training_step", partial(self._wrapped, dry_run, batch_idx))

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._unwrap_step()
        if self._penalty is not None:
            self._total = self._penalty.abs() + (0 if self._total is None else self._total)
            self._log.write(trainer, {f"{self._log_name}/penalty": self._penalty})

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._unwrap_step()  # a batch that the module skips has no end
        if self._total is not None and not 0 < self._total < torch.inf:
            problem = "exactly zero, so it does nothing" if self._total == 0 else "infinite or NaN"
            warnings.warn(
                f"The penalty of {type(self).__name__} has been {problem}. Check its settings and the layers that it "
                "reads.",
                PMHWarning,
                stacklevel=1,
            )

    @abstractmethod
    def _step(self, step: Step, dry_run: DryRun, generator: Generator) -> Any:
        """Run ``step`` once, and return its output with the loss changed."""

    def _approve(self, plan: Plan, observations: Observations) -> None:
        require_sites_outside_checkpoints(plan)
        rank_zero_info(f"{type(self).__name__}: {plan}.")

    def _penalised(self, output: Any, penalty: Callable[[Tensor], Tensor], weight: float) -> Any:
        """``penalty`` is given the task loss, and is not called for a batch that the step skips."""
        if (loss := loss_of(output)) is None:
            return output
        if not (value := penalty(loss)).requires_grad:
            raise PMHError(
                f"The penalty of {type(self).__name__} has no gradient path. Unfreeze the layers that it is computed "
                "from."
            )
        self._penalty = value.detach()
        return with_loss(output, loss + weight * value)

    def _wrapped(self, dry_run: DryRun, batch_idx: int, training_step: Callable[..., Any], *args: Any) -> Any:
        trainer = dry_run.trainer
        moment = trainer.global_rank, trainer.current_epoch, batch_idx
        generator = generator_for(dry_run.device, self._seed, self._log_name, *moment)
        dry_run.rehearse()
        # Compiled code would draw other dropout masks than the dry runs do, and has no second derivative.
        with torch.compiler.set_stance("force_eager"):
            return self._step(partial(training_step, *args), dry_run, generator)
