from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import lru_cache, partial
from typing import Any, get_args

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor

from pmh_lightning._batches.reading import Rows, require_rereadable
from pmh_lightning._compat import is_logging_step
from pmh_lightning._engine import DryRun, Interceptor, Observations, Plan, StepCallback, has_lazy_layers, loss_of
from pmh_lightning._probing.perturbation import interceptor_for
from pmh_lightning._probing.views import ViewBatches
from pmh_lightning._storage.formats import require_known_format
from pmh_lightning.callbacks.pmh import checks
from pmh_lightning.callbacks.pmh.arms import ArmNuisance
from pmh_lightning.callbacks.pmh.health import Health
from pmh_lightning.callbacks.pmh.schedule import Progress, Schedule
from pmh_lightning.callbacks.pmh.settings import Distance, Penalty, Scheme, StepSettings, Unit
from pmh_lightning.callbacks.pmh.step import Outcome, PerturbedStep
from pmh_lightning.callbacks.pmh.unlabelled import UnlabelledRows
from pmh_lightning.callbacks.pmh.view_step import ViewStep
from pmh_lightning.callbacks.pmh.zero_delta import require_plain_step_at_zero_delta
from pmh_lightning.callbacks.step_log import StepLog, log_hyperparameters
from pmh_lightning.errors import require_choice
from pmh_lightning.nuisance import Nuisance, PerPosition, SecondView, Subspace
from pmh_lightning.nuisance.base import require_nuisance
from pmh_lightning.nuisance.controls import Arm
from pmh_lightning.randomness import derive_seed

_STATE_FORMAT = 3


class PMHCallback(StepCallback):
    """A callback that trains any LightningModule to keep its features still under a nuisance.

    A nuisance is a random change δ of the input x that keeps the label. The callback adds the penalty ``weight ·
    E‖φ(x+δ) − φ(x)‖²`` on the encoder's features φ to the loss, and the module needs no change. It logs
    ``pmh/penalty``, ``pmh/weight`` and ``pmh/share``, which is the weighted penalty over the task loss.

    Each argument can be read back as an attribute of the same name. A new value takes effect when ``fit`` next starts.

    Args:
        nuisance: The distribution of δ, or a ``SecondView`` of the training samples.
        encoder: The dotted name of the submodule or method that makes the features, and is run a second time. By
            default it is the first submodule with parameters that ``training_step`` calls.
        layers: The dotted names or globs of the submodules whose outputs are the features. By default the features are
            what enters the task head.
        inject: The place where δ is added: the name of a submodule, for its output, or ``"input:NAME"`` for one of the
            encoder's inputs. By default it is the first floating-point input, or the embedding of token ids.
        arm: The variant to train. ``"matched"`` is the method, and the others are controls to compare it with.
            ``"erm"`` is plain training, and ``"augment"`` perturbs the samples but adds no penalty. ``"isotropic"``,
            ``"wrong"`` and ``"signal"`` keep the energy of δ, but point it in all directions, in random ones, or in
            those that carry the label.
        scheme: The way the two passes are arranged. ``"mixed"`` perturbs samples inside the module's own pass, so the
            task loss sees them, and gets their clean features from a pass without gradient. ``"paired"`` leaves the
            module's pass clean, and runs the perturbed samples in a second pass with gradient.
        fraction: The share of samples that are perturbed, on average.
        weight: The factor that the penalty is multiplied by once the ramp is over.
        warmup: The time at the start during which nothing is perturbed. A float is a share of training, and an int is a
            number of training steps.
        ramp: The time after the warm-up over which the weight rises along a cosine, as a share of training (float) or
            in training steps (int). By default it is half of training, but at most 2,000 steps.
        cap: The largest size of the weighted penalty, as a multiple of the task loss. By default there is no limit.
        normalize: Whether each sample's features are scaled to unit length before they are compared.
        stop_gradient: Whether the clean features are treated as a constant. They always are under ``"mixed"``, and by
            default are not under ``"paired"``.
        task_mix: The share of the task loss that is taken on the perturbed inputs. It needs ``scheme="paired"``.
        penalty: The way the penalty is computed. ``"difference"`` compares two passes. ``"exact"`` is Tr(JᵀJΣ) for the
            encoder's Jacobian J and the nuisance's covariance Σ, and takes a Jacobian-vector product for each of the
            nuisance's directions. ``"jvp"`` estimates that from one product, along a drawn δ.
        signal: The directions that carry the label, for ``arm="signal"``, as a tensor of shape ``(rank, *input shape)``
            or a subspace. By default they are the differences between the class means, or the regression weights, at
            the place where δ is added.
        unlabelled: Samples without labels, such as a DataLoader or the name under which the DataModule holds one. Each
            penalised step also perturbs a batch of them, and the penalty is the mean over the two batches.
        seed: The seed of the callback's own random numbers. By default it is derived from the global seed.
        unit: The thing that ``fraction`` is a share of. ``"batches"`` perturbs every sample of some batches, and leaves
            the other steps alone. ``"rows"`` perturbs some samples of every batch, which launches more kernels. By
            default it is ``"batches"``, or what it was in the checkpoint that training resumes from.
        distance: A function that takes the place of the mean squared distance, and of ``normalize``. It is given a list
            of each layer's clean features, a list of the perturbed ones, and the encoder's input tensors by name, and
            returns the penalty as a scalar tensor.
        hard_cap: Whether a penalty that exceeds ``cap`` loses its gradient, as in most of the PMH authors' recipes. By
            default it is scaled down, and keeps its direction.

    Raises:
        PMHError: If an argument is out of range or conflicts with another. A model or Trainer on which the penalty
            would be wrong is refused when training starts.

    Example:
        A sensor's offset moves all four inputs together, so the nuisance is that one direction.

        >>> import lightning as L
        >>> from torch import nn
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> from pmh_lightning.nuisance import Subspace
        >>> class Model(L.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.encoder, self.head = nn.Linear(4, 8), nn.Linear(8, 2)
        ...     def training_step(self, batch, batch_idx):
        ...         return nn.functional.cross_entropy(self.head(self.encoder(batch[0])), batch[1])
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), lr=0.1)
        >>> x = torch.randn(32, 4)
        >>> batches = DataLoader(TensorDataset(x, (x[:, 0] > x[:, 1]).long()), batch_size=8)
        >>> callback = PMHCallback(Subspace(torch.ones(1, 4), sigma=0.5))
        >>> trainer = L.Trainer(
        ...     callbacks=[callback], max_epochs=1, accelerator="cpu", logger=False,
        ...     enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        ... )
        >>> trainer.fit(Model(), batches)
        >>> bool(trainer.callback_metrics["pmh/penalty"] > 0)
        True
    """

    _takes_fsdp = True

    def __init__(
        self,
        nuisance: Nuisance,
        *,
        encoder: str | None = None,
        layers: str | Sequence[str] | None = None,
        inject: str | None = None,
        arm: Arm = "matched",
        scheme: Scheme = "mixed",
        fraction: float = 0.25,
        weight: float = 1.0,
        warmup: int | float = 0,
        ramp: int | float | None = None,
        cap: float | None = None,
        normalize: bool = True,
        stop_gradient: bool | None = None,
        task_mix: float = 0.0,
        penalty: Penalty = "difference",
        signal: Tensor | Subspace | PerPosition | None = None,
        unlabelled: Rows = None,
        seed: int | None = None,
        unit: Unit | None = None,
        distance: Distance | None = None,
        hard_cap: bool = False,
    ) -> None:
        super().__init__()
        self.nuisance, self.encoder, self.layers, self.inject = nuisance, encoder, layers, inject
        self.arm, self.scheme, self.fraction, self.weight = arm, scheme, fraction, weight
        self.warmup, self.ramp, self.cap, self.normalize = warmup, ramp, cap, normalize
        self.stop_gradient, self.task_mix, self.penalty = stop_gradient, task_mix, penalty
        self.signal, self.unlabelled, self.seed, self.unit = signal, unlabelled, seed, unit
        self.distance, self.hard_cap = distance, hard_cap
        # Lightning wants distinct keys before it tells a callback its place among the others.
        self._name = f"pmh_{id(self)}"
        self._interceptor: Interceptor | None = None
        self._unlabelled: UnlabelledRows | None = None
        self._views: ViewBatches | None = None
        self._start_afresh(seed=0)

    @property
    def estimate(self) -> Nuisance | None:
        """The nuisance with each ``Estimated`` replaced by its latest estimate, or None before there is one."""
        return self._arm.estimation.result

    @property
    def state_key(self) -> str:
        return f"PMHCallback[{self._name}]"

    def state_dict(self) -> dict[str, Any]:
        own = {"format": _STATE_FORMAT, "seed": self._seed, "batches": self._batches, "unit": self._unit}
        return own | {"total_steps": self._schedule.total_steps} | self._arm.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require_known_format("PMH", state_dict, _STATE_FORMAT)
        if self.seed not in (None, state_dict["seed"]):
            rank_zero_warn(f"`seed` is {state_dict['seed']}, as in the training that is resumed, and not {self.seed}.")
        self._seed, self._batches = state_dict["seed"], state_dict["batches"]
        self._schedule.total_steps = state_dict["total_steps"]
        self._unit = self.unit or state_dict.get("unit", "rows")  # as it always was in formats 1 and 2
        self._arm.load_state_dict(state_dict)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        position = self._position(trainer)
        self._name = f"pmh_{position + 1}" if position else "pmh"
        if stage != "fit":
            return
        super().setup(trainer, pl_module, stage)
        seed = derive_seed(torch.initial_seed(), position) if self.seed is None else self.seed
        state = self.state_dict() if trainer.global_step else None
        self._start_afresh(trainer.strategy.broadcast(seed))
        if state is not None:
            self.load_state_dict(state)
        count = sum(isinstance(callback, PMHCallback) for callback in trainer.callbacks)  # type: ignore[attr-defined]
        checks.check_trainer(trainer, self._settings, count)
        if isinstance(self.nuisance, SecondView):
            checks.check_second_view(trainer, self.nuisance, self._settings, self.unlabelled is not None, count)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # This is not done in setup, which comes before configure_model.
        names, approve = (self.encoder, self.layers, self.inject), partial(self._approve, trainer)
        self._interceptor = interceptor_for(self.nuisance, pl_module, names, approve, needs_gradient=True)
        self._health, self._log = Health(self._settings.normalize), StepLog()
        self._has_gradient_path = self._is_verified = False
        self._announced: str | None = None
        log_hyperparameters(trainer, self._name, self)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._settings.arm != "erm":
            self._schedule.start(trainer)
            if self._batches and self._schedule.factor(self._steps_taken(trainer) - 1) is not None:
                self._health.note_earlier_training()
        if self.unlabelled is not None and self._settings.penalises:
            self._unlabelled = UnlabelledRows(trainer, self.unlabelled, self._settings)
        if isinstance(self.nuisance, SecondView) and self._settings.arm in ("matched", "augment"):
            self._views = ViewBatches(trainer, self.nuisance)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._settings.arm == "erm":
            return
        assert self._interceptor is not None
        make_dry_run = partial(DryRun, trainer, self._interceptor, batch, batch_idx)
        self._outcome, progress = Outcome(), Progress(self._batches, trainer.current_epoch)
        self._factor = self._schedule.factor(self._steps_taken(trainer))
        self._arm.prepare(make_dry_run, progress.epochs, self._seed, is_warming_up=self._factor is None)
        if self._batches == 0 and has_lazy_layers(pl_module):
            pass  # they take their sizes from this step, which runs untouched
        elif self._factor is None and self._interceptor.plan is None:
            self._wrap_step(trainer, "training_step", partial(self._discovering_step, pl_module))
        elif self._factor is not None and self._takes_batch(progress):
            needs_dry_run = self._unlabelled or self._views or (not self._is_verified and DryRun.is_possible(trainer))
            step = partial(self._perturbed_step, trainer, progress, make_dry_run() if needs_dry_run else None)
            self._wrap_step(trainer, "training_step", step)
        self._batches += 1

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._settings.arm == "erm":
            return
        self._unwrap_step()
        self._health.note(self._outcome, gave_loss=not pl_module.automatic_optimization or loss_of(outputs) is not None)
        if is_logging_step(trainer):
            self._health.review()
        if self._settings.penalises:
            self._log.write(trainer, self._logged_values())

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._unwrap_step()  # a batch that the module skips has no end
        self._health.review()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._interceptor = self._unlabelled = self._views = None
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._health.review_at_end()

    def _start_afresh(self, seed: int) -> None:
        """Check the arguments, and forget any earlier training."""
        require_nuisance("nuisance", self.nuisance)
        require_rereadable("unlabelled", self.unlabelled)
        self._settings = StepSettings(*(getattr(self, field.name) for field in fields(StepSettings)))
        self._schedule = Schedule(self.warmup, self.ramp)
        self._arm = ArmNuisance(self.arm, self.nuisance, self.signal)
        self._seed, self._batches, self._unit = seed, 0, self.unit or "batches"
        require_choice("unit", self._unit, get_args(Unit))

    def _steps_taken(self, trainer: Trainer) -> int:
        """Under manual optimisation a batch may take several optimiser steps, so batches are counted."""
        return trainer.global_step if trainer.lightning_module.automatic_optimization else self._batches

    def _takes_batch(self, progress: Progress) -> bool:
        """Steps with nothing to perturb run untouched, but for the first, which shows what the encoder is."""
        plan = self._interceptor.plan if self._interceptor else None
        return plan is None or bool(plan.row_inputs) or progress.rounded(self._settings.fraction) > 0

    def _discovering_step(self, module: LightningModule, training_step: Callable[..., Any], *args: Any) -> Any:
        """A step of the warm-up, in which the encoder is looked for so that mistakes show early."""
        assert self._interceptor is not None
        with self._interceptor.intercepting(None, may_wait=True):
            return self._concluded(module, training_step(*args))

    def _perturbed_step(
        self,
        trainer: Trainer,
        progress: Progress,
        dry_run: DryRun | None,
        training_step: Callable[..., Any],
        *args: Any,
    ) -> Any:
        interceptor, module, nuisance = self._interceptor, trainer.lightning_module, self._arm.current
        assert interceptor is not None
        assert nuisance is not None
        self._check_gradient_path_once(trainer, interceptor.plan)
        if dry_run is not None and not self._is_verified:
            self._is_verified = require_plain_step_at_zero_delta(dry_run, interceptor, self._settings, nuisance)
        seed = derive_seed(self._seed, trainer.global_rank, progress.batches)
        make_step = partial(ViewStep, self._views, dry_run) if self._views and dry_run else PerturbedStep
        step = make_step(
            module,
            interceptor,
            self._settings,
            nuisance,
            weight=self._weight_now(),
            progress=progress,
            seed=seed,
            unlabelled_penalty=self._unlabelled.penalty(dry_run, nuisance, seed)
            if self._unlabelled and dry_run
            else None,
        )
        self._outcome = step.outcome
        return self._concluded(module, step.run(training_step, *args))

    def _concluded(self, module: LightningModule, output: Any) -> Any:
        """A step that gave a loss must have shown its encoder, and what was chosen is announced once."""
        assert self._interceptor is not None
        if loss_of(output) is not None or not module.automatic_optimization:
            self._interceptor.require_found("training_step")
        if (plan := self._interceptor.plan) is not None and not self._announced:
            settings, self._announced = self._settings, f"{plan}."
            if plan.why_whole and settings.fraction < 1:
                reason = f", since {plan.why_whole}" if self._unit == "rows" else ""
                self._announced += f" It takes {settings.fraction:.0%} of the batches whole{reason}."
            rank_zero_info(f"PMH ({settings.arm}, {settings.scheme}): {self._announced}")
        return output

    def _approve(self, trainer: Trainer, plan: Plan, observations: Observations) -> str | None:
        checks.check_plan(plan, observations, self._settings, self._arm.current)
        self._check_gradient_path_once(trainer, plan)
        if self._unit == "batches":
            return "`unit` is 'batches'"
        return checks.why_whole_batches(plan, self._settings, self.nuisance)

    def _check_gradient_path_once(self, trainer: Trainer, plan: Plan | None) -> None:
        """This waits until the warm-up has ended, since the encoder may be unfrozen during it."""
        if plan is not None and self._settings.penalises and self._factor is not None and not self._has_gradient_path:
            checks.check_gradient_path(plan, trainer)
            self._has_gradient_path = True

    def _weight_now(self) -> float:
        return self._settings.weight * (self._factor or 0)

    def _logged_values(self) -> dict[str, Tensor]:
        values = {
            "weight": _as_tensor(self._weight_now()),
            "penalty": self._outcome.penalty,
            "share": self._outcome.share,
        }
        return {f"{self._name}/{name}": value for name, value in values.items() if value is not None}


@lru_cache(maxsize=4)
def _as_tensor(weight: float) -> Tensor:
    """Once the ramp is over, a step without a penalty then adds no operation at all."""
    return torch.full((), weight, dtype=torch.float32, device="cpu")
