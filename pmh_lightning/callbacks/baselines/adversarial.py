from typing import Any, Literal, get_args

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Generator, Tensor

from pmh_lightning._engine import DryRun, Observations, Plan, Predictions
from pmh_lightning._probing.perturbation import adding
from pmh_lightning.callbacks.baselines.base import Step, TrainingBaseline
from pmh_lightning.errors import PMHError, require_choice, require_number
from pmh_lightning.estimate.attack import PGD, gradient_of, unit_rows

Outputs = Literal["classes", "labels", "values"]

#: As a share of the radius. The published 1e-6 is lost to rounding in single precision.
_PROBE_LENGTH = 0.1


class AdversarialTraining(TrainingBaseline):
    """A callback for adversarial training with projected gradient descent, or PGD (Madry et al., 2018).

    The module's training step sees each sample under the attack that raises its loss most.

    Args:
        attack: The attack, such as ``PGD(8 / 255, mean=mean, std=std, clamp=(0, 1))``. Each of its steps runs
            ``training_step`` once more.
        encoder: The dotted name of the submodule or method that makes the features. By default it is the first
            submodule with parameters that ``training_step`` calls.
        inject: The place where the input is changed: the name of a submodule, for its output, or ``"input:NAME"`` for
            one of the encoder's inputs. By default it is the input of measurements, or the embedding of token ids.

    Raises:
        PMHError: If ``attack`` is not a ``PGD``.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> trainer = Trainer(callbacks=[AdversarialTraining(PGD(radius=8 / 255, steps=3))])
    """

    _log_name = "pgd"

    def __init__(self, attack: PGD, *, encoder: str | None = None, inject: str | None = None) -> None:
        super().__init__(encoder, None, inject)
        if not isinstance(attack, PGD):
            raise PMHError(f"`attack`: got {attack!r}. Give a `pmh_lightning.estimate.PGD`, such as `PGD(radius=0.1)`.")
        self.attack = attack

    def _approve(self, plan: Plan, observations: Observations) -> None:
        super()._approve(plan, observations)
        self.attack.check(observations.at_sites[None])

    def _step(self, step: Step, dry_run: DryRun, generator: Generator) -> Any:
        if (reading := dry_run.try_to_read(dry_run.batch)) is None:
            return step()
        delta = self.attack.delta(dry_run.loss_by_delta(dry_run.batch), reading[0], generator)
        with self._interceptor.editing(adding(delta), first_call_only=True):
            return step()


class VAT(TrainingBaseline):
    """A callback for virtual adversarial training (Miyato et al., 2018).

    It finds the small change δ of each input that moves the predictions most, and penalises that movement.

    Args:
        radius: The Euclidean length of each sample's δ.
        weight: The factor that the penalty is multiplied by before it joins the loss.
        iterations: The number of power iterations that find δ. Each costs a forward and a backward pass.
        outputs: The way predictions are compared. ``"classes"`` compares softmax distributions, ``"labels"`` compares a
            sigmoid for each output, and ``"values"`` takes the squared distance between the outputs themselves.
        output: The dotted name of the submodule that gives the predictions. By default it is the last one with a weight
            matrix.
        encoder: The dotted name of the submodule or method that makes the features. By default it is the first
            submodule with parameters that ``training_step`` calls.
        inject: The place where the input is changed: the name of a submodule, for its output, or ``"input:NAME"`` for
            one of the encoder's inputs. By default it is the input of measurements, or the embedding of token ids.

    Raises:
        PMHError: If an argument is out of range.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> trainer = Trainer(callbacks=[VAT(radius=0.5)])
    """

    _log_name = "vat"

    def __init__(
        self,
        radius: float,
        *,
        weight: float = 1.0,
        iterations: int = 1,
        outputs: Outputs = "classes",
        output: str | None = None,
        encoder: str | None = None,
        inject: str | None = None,
    ) -> None:
        super().__init__(encoder, None, inject)
        require_number("radius", radius, positive=True)
        require_number("weight", weight)
        require_number("iterations", iterations)
        require_choice("outputs", outputs, get_args(Outputs))
        self.radius, self.weight, self.iterations = radius, weight, int(iterations)
        self.outputs, self.output = outputs, output

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        self._predictions = Predictions(pl_module, self.output)

    def _step(self, step: Step, dry_run: DryRun, generator: Generator) -> Any:
        if (reading := dry_run.try_to_read(dry_run.batch)) is None:
            return step()
        x = reading[0]
        clean = self._predictions.from_dry_run(dry_run).detach()

        def divergence(delta: Tensor) -> Tensor:
            moved = self._predictions.from_dry_run(dry_run, adding(delta))
            return _divergence(clean, moved, self.outputs)

        direction = unit_rows(torch.randn(x.shape, generator=generator, device=x.device, dtype=torch.float32))
        for _ in range(self.iterations):
            direction = unit_rows(gradient_of(divergence, _PROBE_LENGTH * self.radius * direction))
        # Before the user's pass, so that all passes start from one random state and draw the same dropout masks.
        penalty = divergence(self.radius * direction)
        return self._penalised(step(), lambda loss: penalty, self.weight)


def _divergence(clean: Tensor, moved: Tensor, outputs: Outputs) -> Tensor:
    """The mean over samples and positions. A sequence has its outputs last, and a feature map second."""
    clean, moved = (p[:, None] if p.ndim == 1 else p.movedim(1, -1) if p.ndim > 3 else p for p in (clean, moved))
    if outputs == "values":
        return (moved - clean).square().sum(dim=-1).mean()
    if outputs == "labels":
        clean, moved = (torch.stack([logits, torch.zeros_like(logits)], dim=-1) for logits in (clean, moved))
    elif clean.shape[-1] == 1:
        raise PMHError(
            "`outputs`: there is one prediction for each sample, so its softmax never moves. Use 'labels' or 'values'."
        )
    log_p, log_q = clean.log_softmax(dim=-1), moved.log_softmax(dim=-1)
    return (log_p.exp() * (log_p - log_q)).sum(dim=-1).mean()
