"""Scores one trained module without and with the deployment shift."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer, seed_everything

from pmh_lightning import scores
from pmh_lightning.callbacks import Projection
from pmh_lightning.callbacks.evaluation import DeploymentShift
from pmh_lightning.callbacks.sandbox import attributes_kept
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.nuisance.scaled import scaled
from pmh_lightning.study import profile
from pmh_lightning.study.arms import Arms
from pmh_lightning.study.assessment import Findings
from pmh_lightning.study.callbacks import WholeSetMonitor
from pmh_lightning.study.data import Data, loaders_for
from pmh_lightning.study.identity import describe
from pmh_lightning.trainers import evaluator_for

Split = Literal["test", "val"]

#: Besides the shift's own strength, those at which the robustness curve is measured.
_STRENGTHS = (0.5, 2.0)
_GEOMETRY = ("drift", "tdi", "layout_tdi")


@dataclass(frozen=True)
class Fitted:
    arm: str
    module: LightningModule
    data: Data
    trainer: Trainer
    diverged: bool
    findings: Findings


@dataclass(frozen=True)
class Logged:
    """What the module logged on clean data, what was measured beside it, and what it logged by the shift's strength.

    There are no strengths if the shifts are the data's own.
    """

    clean: dict[str, float]
    geometry: dict[str, float]
    by_strength: dict[float, dict[str, float]]


@dataclass(frozen=True)
class Evaluation:
    arms: Arms
    shift: Nuisance | None
    over_shifts: scores.OverShifts
    shifted_data: Callable[[], Data] | None
    split: Split

    def run(
        self, fitted: Fitted, seed: int, options: Mapping[str, Any], checkpoint: str | None, *, is_trial: bool
    ) -> Logged:
        def results(data: Data, *callbacks: Any) -> list[Mapping[str, float]]:
            trainer = evaluator_for(fitted.module, copy.deepcopy(options), [*self._projection(fitted), *callbacks])
            seed_everything(seed, workers=True, verbose=False)
            evaluate = trainer.test if self.split == "test" else trainer.validate
            with attributes_kept(fitted.module.modules()):  # a module that is tested once need not reset its metrics
                found = evaluate(
                    fitted.module,
                    ckpt_path=checkpoint,
                    verbose=False,
                    weights_only=True,
                    **loaders_for(data, self.split),
                )
            if not found:
                raise PMHError(f"A study needs a {self.split} loader, and there is none. Give one.")
            return found

        encoder, layers, inject = names = self.arms.names
        shift = self.shift or fitted.findings.nuisance
        assert shift is not None
        monitor = WholeSetMonitor(shift, encoder=encoder, layers=layers, inject=inject, seed=seed)
        by_loader = results(fitted.data, monitor, profile.Profile(shift, names, seed))
        clean = scores.joined(by_loader)
        ours = {f"{self.split}/{name}": name for name in _GEOMETRY}
        ours |= {name: name.removeprefix(profile.PREFIX) for name in clean if name.startswith(profile.PREFIX)}
        geometry = {name: clean.pop(key) for key, name in ours.items() if key in clean}
        if self.shifted_data is not None:
            return Logged(clean, geometry, {1.0: scores.joined(results(self.shifted_data()))})
        strengths = [1.0] if len(by_loader) == 1 or self.shift is not None else []
        if len(by_loader) == 1 and not is_trial:
            strengths += _STRENGTHS
        shifts = {s: DeploymentShift(shift if s == 1 else scaled(shift, s), names, seed) for s in strengths}
        return Logged(clean, geometry, {s: scores.joined(results(fitted.data, c)) for s, c in shifts.items()})

    def score_name(self, given: str | None, logged: Logged) -> str:
        return scores.score_name(given, logged.clean, "test_step" if self.split == "test" else "validation_step")

    def metrics(self, logged: Logged, score: str, higher_is_better: bool) -> dict[str, float]:
        by_shift = scores.by_shift(score, logged.clean)
        by_strength = {strength: values[score] for strength, values in logged.by_strength.items()}
        if not by_strength and not by_shift:
            raise PMHError(
                f"There are several {self.split} loaders, so all but the first are taken as shifts, but nothing is "
                f"logged as '{score}/SHIFT'. Log the score for each loader, or name a nuisance as shift."
            )
        shifted = (
            by_strength.pop(1.0)
            if by_strength
            else scores.over_shifts(self.over_shifts, list(by_shift.values()), higher_is_better)
        )
        return {
            "clean": logged.clean[score],
            "shifted": shifted,
            **logged.geometry,
            **{f"shifted/{name}": value for name, value in by_shift.items()},
            **{f"strength/{strength:g}": value for strength, value in by_strength.items()},
        }

    def shift_in_words(self, logged: Logged) -> Any:
        if not logged.by_strength:
            return f"the {self.over_shifts} of the data's own shifts"
        return describe(self.shift or self.arms.nuisance) if self.shifted_data is None else "a second data set"

    def _projection(self, fitted: Fitted) -> list[Projection]:
        """A model that was trained behind one is evaluated behind it."""
        if not isinstance(callback := self.arms.callback(fitted.arm), Projection):
            return []
        assert fitted.findings.projection_state is not None
        callback.load_state_dict(fitted.findings.projection_state)
        return [callback]
