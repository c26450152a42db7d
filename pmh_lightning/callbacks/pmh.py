from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from pmh_lightning._batches.reading import Rows, require_rereadable
from pmh_lightning._core.randomness import derive_seed
from pmh_lightning.callbacks.arm import ArmNuisance
from pmh_lightning.callbacks.base import StepCallback, require_known_format
from pmh_lightning.callbacks.batch_norm import is_synchronised
from pmh_lightning.callbacks.estimation import Estimation
from pmh_lightning.callbacks.health import Health
from pmh_lightning.callbacks.plan import Plan
from pmh_lightning.callbacks.probe import Findings
from pmh_lightning.callbacks.refusals import check_checkpointing, check_gradient_path, check_trainer, check_widths
from pmh_lightning.callbacks.rehearsal import Rehearsal
from pmh_lightning.callbacks.schedule import Moment, Schedule
from pmh_lightning.callbacks.selection import Selection
from pmh_lightning.callbacks.settings import Penalty, Scheme, Settings
from pmh_lightning.callbacks.step import Outcome, PerturbedStep, loss_of
from pmh_lightning.callbacks.step_log import StepLog, is_logging_step
from pmh_lightning.callbacks.tangents import required_factor
from pmh_lightning.callbacks.unlabelled import UnlabelledRows
from pmh_lightning.callbacks.watcher import EncoderWatcher
from pmh_lightning.nuisance import Nuisance, PerPosition, Subspace
from pmh_lightning.nuisance.base import require_nuisance
from pmh_lightning.nuisance.controls import Arm
from pmh_lightning.nuisance.placed import placements

_STATE_FORMAT = 2


class PMHCallback(StepCallback):
    """Adds ``weight · E‖φ(x+δ) − φ(x)‖²`` to the loss of any LightningModule, which needs no change.

    Args:
        nuisance: The distribution of δ.
        encoder: Dotted name of the submodule, or of the method, that is run a second time. By default, the first one
            with parameters that ``training_step`` calls.
        layers: Dotted names or globs of the submodules whose outputs are φ. By default, what enters the task head.
        inject: Where δ is added: to the output of a submodule, given by name, or to one of the encoder's inputs, as
            ``"input:NAME"``. By default, its first floating-point input; for token ids, their embedding.
        arm: ``"matched"`` is the method; the others are its controls.
        scheme: ``"mixed"`` perturbs rows inside the module's own pass, and gets their clean features without
            gradient. ``"paired"`` leaves that pass alone, and runs the perturbed rows with gradient.
        fraction: The share of rows that are perturbed, on average.
        weight: The penalty's peak weight.
        warmup: The time during which nothing is perturbed. A float is a share of training, an int is steps.
        ramp: The time over which the weight then rises on a cosine, likewise. By default, half of training, but at
            most 2,000 steps.
        cap: The weighted penalty's largest size relative to the task loss, or None.
        normalize: Whether each row of φ is L2-normalised.
        stop_gradient: Whether the clean side is a constant. It always is under ``"mixed"``, and by default is not
            under ``"paired"``.
        task_mix: Under ``"paired"``, the share of the task loss that is taken on the perturbed inputs.
        penalty: ``"difference"`` compares two passes. ``"exact"`` is Tr(JᵀJΣ), from a Jacobian-vector product for each
            of the nuisance's directions; ``"jvp"`` takes one product, along a drawn δ.
        signal: For ``arm="signal"``, directions ``(rank, *input shape)`` that carry the label, or their subspace. By
            default, the class means' differences, or the regression weights, at the place where δ is added.
        unlabelled: Rows without labels, such as a DataLoader, or the name under which the DataModule holds them. Each
            penalised step also perturbs a batch of them, and the penalty is the mean of the two batches'.
        seed: Of the callback's own random numbers. By default, derived from the global seed.
    """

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
    ) -> None:
        super().__init__()
        require_nuisance("nuisance", nuisance)
        self.nuisance = nuisance
        self._names = encoder, layers, inject
        self._settings = Settings(arm, scheme, fraction, weight, cap, normalize, stop_gradient, task_mix, penalty)
        self._schedule = Schedule(warmup, ramp)
        self._arm = ArmNuisance(arm, signal)
        require_rereadable("unlabelled", unlabelled)
        self._given_seed, self._given_unlabelled = seed, unlabelled
        self._unlabelled: UnlabelledRows | None = None
        # Lightning wants distinct keys before it tells a callback its place among the others.
        self._name = f"pmh_{id(self)}"
        self._watcher: EncoderWatcher | None = None
        self._start_afresh(seed=0)

    @property
    def estimate(self) -> Nuisance | None:
        """The nuisance with each ``Estimated`` replaced by its latest estimate, or None before there is one."""
        return self._estimation.result

    @property
    def state_key(self) -> str:
        return f"PMHCallback[{self._name}]"

    def state_dict(self) -> dict[str, Any]:
        return {
            "format": _STATE_FORMAT,
            "seed": self._seed,
            "batches": self._batches,
            "total_steps": self._schedule.total_steps,
            "signal": self._arm.state_dict(),
            "estimates": self._estimation.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require_known_format("PMH", state_dict, _STATE_FORMAT)
        self._seed, self._batches = state_dict["seed"], state_dict["batches"]
        self._schedule.total_steps = state_dict["total_steps"]
        self._arm.load_state_dict(state_dict["signal"])
        self._estimation.load_state_dict(state_dict.get("estimates", []))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        position = self._position(trainer)
        self._name = f"pmh_{position + 1}" if position else "pmh"
        if stage != "fit":
            return
        super().setup(trainer, pl_module, stage)
        check_trainer(trainer, self._settings, sum(isinstance(c, PMHCallback) for c in trainer.callbacks))  # type: ignore[attr-defined]
        if trainer.global_step == 0:
            seed = derive_seed(torch.initial_seed(), position) if self._given_seed is None else self._given_seed
            self._start_afresh(trainer.strategy.broadcast(seed))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        selection = Selection(
            pl_module, *self._names, self.nuisance
        )  # not in setup, which comes before configure_model
        self._watcher = EncoderWatcher(selection, partial(self._approve, trainer), needs_gradient=True)
        self._health = Health(self._settings.normalize)
        self._log = StepLog()
        self._has_gradient_path = self._was_warming_up = False
        self._announced: str | None = None
        self._arm_nuisance: Nuisance | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._settings.arm != "erm":
            self._schedule.start(trainer)
        if self._given_unlabelled is not None and self._settings.penalises:
            self._unlabelled = UnlabelledRows(trainer, self._given_unlabelled, self._settings)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._settings.arm == "erm":
            return
        self._outcome = Outcome()
        self._factor = self._schedule.factor(trainer.global_step if pl_module.automatic_optimization else self._batches)
        moment = Moment(self._batches, trainer.current_epoch)
        self._prepare_nuisance(trainer, batch, batch_idx)
        if self._needs_step(moment):
            assert self._watcher is not None
            rehearsal = Rehearsal(trainer, self._watcher, batch, batch_idx) if self._unlabelled else None
            self._wrap_step(trainer, "training_step", partial(self._training_step, trainer, moment, rehearsal))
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
        self._watcher = self._unlabelled = None
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._health.review_at_end()

    def _start_afresh(self, seed: int) -> None:
        self._seed, self._batches, self._arm.signals = seed, 0, {}
        self._estimation = Estimation(self.nuisance)
        self._schedule.total_steps = None

    def _prepare_nuisance(self, trainer: Trainer, batch: Any, batch_idx: int) -> None:
        """Estimates are made before the first step, so that mistakes show early, and again when a warm-up ends."""
        estimation, is_refresh = self._estimation, self._arm_nuisance is not None
        warm_up_ends = self._was_warming_up and self._factor is not None and bool(estimation.wanted)
        self._was_warming_up = self._factor is None
        if estimation.is_due(trainer.current_epoch) or warm_up_ends or self._arm.lacks_signal():
            assert self._watcher is not None
            rehearsal = Rehearsal(trainer, self._watcher, batch, batch_idx)
            warns = self._settings.arm == "matched" and self._factor is not None and (warm_up_ends or not is_refresh)
            estimation.update(rehearsal, self._seed, model_has_changed=warm_up_ends, warns=warns)
            if self._arm.lacks_signal() or (self._arm.signals and rehearsal.plan.has_hidden_site):
                self._arm.find_signal(rehearsal, self.estimate or self.nuisance, self._seed)
            self._arm_nuisance = None
        if self._arm_nuisance is None:
            self._arm_nuisance = self._arm.made_from(self.estimate or self.nuisance, self._seed)

    def _needs_step(self, moment: Moment) -> bool:
        """Steps with nothing to perturb run untouched, but for the first, which shows what the encoder is."""
        plan = self._watcher.plan if self._watcher else None
        if plan is None:
            return True
        takes_this_batch = bool(plan.row_inputs) or moment.rounded(self._settings.fraction) > 0
        return self._factor is not None and takes_this_batch

    def _training_step(
        self,
        trainer: Trainer,
        moment: Moment,
        rehearsal: Rehearsal | None,
        training_step: Callable[..., Any],
        *args: Any,
    ) -> Any:
        watcher, module = self._watcher, trainer.lightning_module
        assert watcher is not None
        assert self._arm_nuisance is not None
        if self._factor is None:
            with watcher.watching(lambda plan, call: nullcontext(call), may_wait=True):
                output = training_step(*args)
        else:
            if watcher.plan is not None:
                self._check_gradient_path_once(trainer, watcher.plan)
            seed, unlabelled_penalty = derive_seed(self._seed, trainer.global_rank, moment.batches), None
            if self._unlabelled is not None and rehearsal is not None:
                unlabelled_penalty = self._unlabelled.penalty(rehearsal, self._arm_nuisance, seed)
            step = PerturbedStep(
                module,
                watcher,
                self._settings,
                self._arm_nuisance,
                weight=self._settings.weight * self._factor,
                moment=moment,
                seed=seed,
                unlabelled_penalty=unlabelled_penalty,
            )
            output = step.run(training_step, *args)
            self._outcome = step.outcome
        if loss_of(output) is not None or not module.automatic_optimization:
            watcher.require_found("training_step")
        self._announce_once(watcher.plan)
        return output

    def _approve(self, trainer: Trainer, plan: Plan, findings: Findings) -> None:
        settings = self._settings
        findings.check(self.nuisance, plan)
        if self._arm_nuisance is not None:
            findings.check(self._arm_nuisance, plan)
            if settings.takes_derivatives and settings.penalty == "exact":
                for place in placements(self._arm_nuisance):
                    required_factor(place.nuisance, findings.injected[place.layer])
        check_checkpointing(plan, findings, settings)
        if settings.penalises:
            check_widths(findings, settings)
        self._check_gradient_path_once(trainer, plan)
        if settings.task_mix:
            plan.take_whole_batches("task_mix needs the loss of a whole batch")
        elif settings.second_pass_has_gradient and any(map(is_synchronised, plan.batch_norms)):
            plan.take_whole_batches("SyncBatchNorm needs a second pass on every rank or on none")

    def _check_gradient_path_once(self, trainer: Trainer, plan: Plan) -> None:
        """Not before the warm-up has ended, since the encoder may be unfrozen during it."""
        if self._settings.penalises and self._factor is not None and not self._has_gradient_path:
            check_gradient_path(plan, trainer)
            self._has_gradient_path = True

    def _announce_once(self, plan: Plan | None) -> None:
        if plan is None or self._announced:
            return
        settings, self._announced = self._settings, f"{plan}."
        if plan.why_whole and settings.fraction < 1:
            self._announced += f" It takes {settings.fraction:.0%} of the batches whole, since {plan.why_whole}."
        rank_zero_info(f"PMH ({settings.arm}, {settings.scheme}): {self._announced}")

    def _logged_values(self) -> dict[str, Tensor]:
        weight = torch.full((), self._settings.weight * (self._factor or 0), dtype=torch.float32)
        values = {"weight": weight, "penalty": self._outcome.penalty, "share": self._outcome.share}
        return {f"{self._name}/{name}": value for name, value in values.items() if value is not None}
