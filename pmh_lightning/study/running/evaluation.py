"""Scores one trained module without and with the deployment shift."""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import Tensor

from pmh_lightning._engine import attributes_kept
from pmh_lightning._probing import scores
from pmh_lightning._probing.answers import AnswerKeeper
from pmh_lightning._probing.evaluation import DeploymentShift
from pmh_lightning._probing.row_scores import Answers, behind
from pmh_lightning._trainers import evaluator_for, stop_if_terminated
from pmh_lightning.callbacks import Projection
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.nuisance.scaled import scaled
from pmh_lightning.study.judging.agreement import PredictionKeeper, predictions_file
from pmh_lightning.study.result import Job
from pmh_lightning.study.running import profile
from pmh_lightning.study.running.assessment import FitRecord
from pmh_lightning.study.running.callbacks import WholeSetMonitor
from pmh_lightning.study.running.data import Data, loaders_for
from pmh_lightning.study.running.identity import describe
from pmh_lightning.study.running.lineup import Lineup
from pmh_lightning.study.running.pace import ScoringWork, batches_in

Split = Literal["test", "val"]

#: Besides the shift's own strength, those at which the robustness curve is measured.
_STRENGTHS = (0.5, 2.0)
_PASSES_OF_THE_MONITOR = 3
_GEOMETRY = ("drift", "tdi", "layout_tdi")


@dataclass(frozen=True)
class Fitted:
    job: Job
    module: LightningModule
    data: Data
    trainer: Trainer
    diverged: bool
    findings: FitRecord
    #: Each evaluation adds what it would take on all of its batches.
    scoring_work: ScoringWork = field(default_factory=ScoringWork)


@dataclass(frozen=True)
class Logged:
    """What the module logged on clean data, what was measured beside it, and what it logged by the shift's strength.

    There are no strengths if the shifts are the data's own. ``answers`` are those of each clean and shifted loader.
    """

    clean: dict[str, float]
    geometry: dict[str, float]
    by_strength: dict[float, dict[str, float]]
    answers: dict[str, list[Answers | None]] = field(default_factory=dict)

    def row_scores(self, metrics: Mapping[str, float]) -> dict[str, Tensor]:
        """Those of the clean and of the shifted score, where the answers reproduce it."""
        found = {name: behind(metrics[name], by_loader) for name, by_loader in self.answers.items()}
        return {name: rows for name, rows in found.items() if rows is not None}

    def clean_answers(self) -> dict[str, Tensor]:
        """A classifier's, with the labels. Its mistakes help to estimate the deployment's class shares."""
        answers = self.answers["clean"][0]
        if answers is None or answers.labels.is_floating_point():
            return {}
        return {"clean/predicted": answers.predicted, "clean/labels": answers.labels}

    def for_uneven_classes(self) -> dict[str, float]:
        return Answers.joined(list(filter(None, self.answers["shifted"]))).for_uneven_classes()


@dataclass(frozen=True)
class Evaluation:
    arms: Lineup
    shift: Nuisance | None
    over_shifts: scores.OverShifts
    shifted_data: Callable[[], Data] | None
    split: Split
    agreement: bool
    #: By stage, the user's limit on its batches.
    limits: Mapping[str, int | float | None] = field(default_factory=dict)

    def run(self, fitted: Fitted, options: Mapping[str, Any], checkpoint: str | None, folder: Path | None) -> Logged:
        """Without a folder, it is a try-out: nothing is written, and there is no robustness curve."""
        seed, shift = fitted.job.seed, self._shift_of(fitted)
        encoder, layers, inject = names = self.arms.names
        monitor = WholeSetMonitor(shift, encoder=encoder, layers=layers, inject=inject, seed=seed)
        evaluate = partial(self._evaluate, fitted, options, checkpoint)
        own = AnswerKeeper()
        by_loader = evaluate(self.split, fitted.data, monitor, profile.Profile(shift, names, seed), own)
        clean = scores.joined(by_loader)
        ours = {f"{self.split}/{name}": name for name in _GEOMETRY}
        ours |= {name: name.removeprefix(profile.PREFIX) for name in clean if name.startswith(profile.PREFIX)}
        geometry = {name: clean.pop(key) for key, name in ours.items() if key in clean}
        for shifts in ([], [DeploymentShift(shift, names, seed)]) if self.agreement else ():
            keeper = PredictionKeeper(folder and predictions_file(folder, bool(shifts)))
            evaluate("predict", fitted.data, keeper, *shifts)
        further = _STRENGTHS if len(by_loader) == 1 and folder is not None else ()
        return Logged(
            clean, geometry, *self._shifted(fitted, partial(evaluate, self.split), own, len(by_loader), further)
        )

    def on_validation(self, fitted: Fitted, options: Mapping[str, Any], checkpoint: str | None) -> Logged:
        """The scores alone."""
        evaluate = partial(self._evaluate, fitted, options, checkpoint, "val")
        own = AnswerKeeper()
        by_loader = evaluate(fitted.data, own)
        return Logged(scores.joined(by_loader), {}, *self._shifted(fitted, evaluate, own, len(by_loader), ()))

    def score_name(self, given: str | None, logged: Logged) -> str:
        return scores.score_name(given, logged.clean, "test_step" if self.split == "test" else "validation_step")

    def metrics(self, logged: Logged, score: str, higher_is_better: bool) -> dict[str, float]:
        by_shift = scores.by_shift(score, logged.clean)
        by_strength = {strength: values[score] for strength, values in logged.by_strength.items()}
        if not by_strength and not by_shift:
            raise PMHError(
                "There are several loaders, so all but the first are taken as shifts, but nothing is logged as "
                f"'{score}/SHIFT'. Log the score for each loader, or pass a nuisance as `shift`."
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

    def _shift_of(self, fitted: Fitted) -> Nuisance:
        shift = self.shift or fitted.findings.nuisance
        assert shift is not None
        return shift

    def _shifted(
        self,
        fitted: Fitted,
        evaluate: Callable[..., list[Mapping[str, float]]],
        own: AnswerKeeper,
        loaders: int,
        further: Sequence[float],
    ) -> tuple[dict[float, dict[str, float]], dict[str, list[Answers | None]]]:
        """What is logged by strength, and the answers. ``own`` has those of the data's own loaders."""
        keeper, by_strength = AnswerKeeper(), {}
        if self.shifted_data is not None:
            by_strength[1.0] = scores.joined(evaluate(self.shifted_data(), keeper))
        elif loaders == 1 or self.shift is not None:
            shift = self._shift_of(fitted)
            for s in (1.0, *further):
                callback = DeploymentShift(shift if s == 1 else scaled(shift, s), self.arms.names, fitted.job.seed)
                by_strength[s] = scores.joined(evaluate(fitted.data, callback, *[keeper] * (s == 1)))
        answers = own.by_loader()
        return by_strength, {"clean": answers[:1], "shifted": keeper.by_loader()[:1] if by_strength else answers[1:]}

    def _evaluate(
        self,
        fitted: Fitted,
        options: Mapping[str, Any],
        checkpoint: str | None,
        stage: str,
        data: Data,
        *callbacks: Any,
    ) -> list[Mapping[str, float]]:
        start, work = time.perf_counter(), fitted.scoring_work
        trainer = evaluator_for(fitted.module, copy.deepcopy(options), [*self._projection(fitted), *callbacks])
        seed_everything(fitted.job.seed, workers=True, verbose=False)
        arguments = {"ckpt_path": checkpoint, "weights_only": True, **loaders_for(data, stage)}
        found: list[Mapping[str, float]] = []
        with attributes_kept(fitted.module.modules()):  # a module that is tested once need not reset its metrics
            if stage == "predict":
                trainer.predict(fitted.module, return_predictions=False, **arguments)
            else:
                evaluate = trainer.test if stage == "test" else trainer.validate
                found = evaluate(fitted.module, verbose=False, **arguments)
        stop_if_terminated(trainer)
        if not found and stage != "predict":
            raise PMHError(f"A study needs a {stage} loader, and there is none. Give one.")
        loaders = getattr(trainer, f"{stage}_dataloaders")
        passes = _PASSES_OF_THE_MONITOR if any(isinstance(c, WholeSetMonitor) for c in callbacks) else 1
        work.further_batches += passes * max(batches_in(loaders, self.limits.get(stage)) - batches_in(loaders, 1), 0)
        work.seconds += time.perf_counter() - start
        return found

    def _projection(self, fitted: Fitted) -> list[Projection]:
        """A model that was trained behind one is evaluated behind it."""
        callback = self.arms.callback(fitted.job.arm, fitted.job.values)
        if not isinstance(callback, Projection):
            return []
        assert fitted.findings.projection_state is not None
        callback.load_state_dict(fitted.findings.projection_state)
        return [callback]
