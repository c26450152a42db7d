"""Trains and evaluates one arm on one seed."""

import copy
import io
import math
import pickle
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything

from pmh_lightning._storage.files import write_tensors
from pmh_lightning._trainers import QUIET, as_callbacks, namespace_of, stop_if_terminated, trainer_for
from pmh_lightning.callbacks.starting_weights import StartingWeights
from pmh_lightning.domains.network import size_before_launch
from pmh_lightning.errors import PMHError, PMHWarning
from pmh_lightning.nuisance.controls import ARMS
from pmh_lightning.study.judging.rows import ROWS_FILE
from pmh_lightning.study.result import METRICS, PROJECTION_FILE, Job, Run
from pmh_lightning.study.running.assessment import Assessment
from pmh_lightning.study.running.callbacks import Supervisor, has_diverged
from pmh_lightning.study.running.data import Data, loaders_for
from pmh_lightning.study.running.evaluation import Evaluation, Fitted
from pmh_lightning.study.running.lineup import Lineup
from pmh_lightning.study.running.pace import TIMED_STEPS

#: A few steps that are timed; one step with the preflight; a trial of the search; or a run that is kept.
Purpose = Literal["pace", "check", "search", "run"]

ONE_BATCH = {f"limit_{stage}_batches": 1 for stage in ("val", "test", "predict")} | dict.fromkeys(
    ("min_epochs", "min_steps")
)
_STEPS = {"pace": TIMED_STEPS, "check": 1}


@dataclass(frozen=True)
class Scoring:
    """The names of the task's score. There is no ``val_score`` if it cannot be had on validation data."""

    score: str
    higher_is_better: bool
    val_score: str | None


@dataclass(frozen=True)
class Experiment:
    """Everything that the runs of a study share."""

    module: Callable[[], LightningModule]
    data: Callable[..., Data]
    arms: Lineup
    trainer: Mapping[str, Any]
    evaluation: Evaluation
    start_from: Path | None = None
    folds: int | None = None

    def with_arms(self, arms: Lineup) -> "Experiment":
        return replace(self, arms=arms, evaluation=replace(self.evaluation, arms=arms))

    def run(self, job: Job, scoring: Scoring, folder: Path, report: Callable[[float], None] | None) -> Run:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", PMHWarning)
            try:
                run = self._run(job, scoring, folder, report)
            except PMHError as error:
                if job.trial is None or not job.values:
                    raise
                return Run(job.arm, job.seed, {}, 0.0, diverged=True, warnings=[str(error)])
        ours = dict.fromkeys(str(warning.message) for warning in caught if warning.category is PMHWarning)
        return replace(run, warnings=list(ours))

    def fit(
        self, job: Job, purpose: Purpose, folder: Path | None = None, report: Callable[[float], None] | None = None
    ) -> Fitted:
        start = time.time()
        seed_everything(job.seed, workers=True, verbose=False)
        data = self.data(fold=job.seed % self.folds) if self.folds else self.data()
        seed_everything(job.seed, workers=True, verbose=False)
        module = self.module()
        if namespace_of(module) is None:
            raise PMHError(
                f"`module`: the factory returned {type(module).__name__}, but it must return a LightningModule."
            )
        options = self._options(module, data, purpose, folder)
        with tempfile.TemporaryDirectory() as scratch:
            assessment = Assessment(
                self.arms.nuisance,
                self.arms.names,
                Path(scratch, "findings.pt"),
                runs_preflight=purpose == "check",
                keeps_sample=purpose in _STEPS and job.arm in ARMS,
                timed_from=start if purpose == "pace" else None,
                estimates_at_end=self.evaluation.shift is None and purpose != "pace",
            )
            starts = [] if self.start_from is None else [StartingWeights(self.start_from)]
            ours = [assessment, self.arms.callback(job.arm, job.values), Supervisor(report, _STEPS.get(purpose))]
            trainer = trainer_for(module, options | {"callbacks": [*starts, *options["callbacks"], *ours]})
            size_before_launch(trainer, module, data)
            diverged = _diverges(trainer, module, data)
            stop_if_terminated(trainer)
            return Fitted(job, module, data, trainer, diverged, assessment.findings())

    def _run(self, job: Job, scoring: Scoring, folder: Path, report: Callable[[float], None] | None) -> Run:
        start = time.perf_counter()
        fitted = self.fit(job, "run" if job.trial is None else "search", folder, report)
        seconds = time.perf_counter() - start - fitted.findings.seconds
        diverged = Run(job.arm, job.seed, dict.fromkeys(METRICS), seconds, diverged=True)
        if fitted.diverged:
            return diverged
        chooser: Any = fitted.trainer.checkpoint_callback
        best = (chooser.best_model_path if getattr(chooser, "monitor", None) else None) or None
        evaluation, measured, rows, checkpoint = self.evaluation, {}, {}, None
        if job.trial is None:
            checkpoint = _kept(fitted, best, folder)
            logged = evaluation.run(fitted, self.trainer, best, folder)
            measured = evaluation.metrics(logged, scoring.score, scoring.higher_is_better)
            rows = logged.row_scores(measured)
            if "shifted" in rows:
                measured |= logged.for_uneven_classes()
            rows |= logged.clean_answers() if "clean" in rows else {}
        if scoring.val_score is not None:
            logged = evaluation.on_validation(fitted, self.trainer, best)
            on_val = evaluation.metrics(logged, scoring.val_score, scoring.higher_is_better)
            measured |= {"val/" * (job.trial is None) + name: on_val[name] for name in ("clean", "shifted")}
            rows |= {f"val/{name}": scores for name, scores in logged.row_scores(on_val).items()}
        if rows and job.trial is None and fitted.trainer.is_global_zero:
            write_tensors(folder / ROWS_FILE, rows)
        if not all(math.isfinite(value) for name, value in measured.items() if name in METRICS):
            return diverged
        metrics = {name: value for name, value in measured.items() if math.isfinite(value)}
        return Run(job.arm, job.seed, dict(metrics), seconds, checkpoint=checkpoint)

    def _options(self, module: LightningModule, data: Data, purpose: Purpose, folder: Path | None) -> dict[str, Any]:
        namespace = namespace_of(module)
        options = copy.deepcopy(dict(self.trainer)) | QUIET  # callbacks and strategies keep state
        callbacks = [
            c for c in as_callbacks(options.get("callbacks")) if not isinstance(c, namespace.callbacks.ProgressBar)
        ]
        savers = [c for c in callbacks if isinstance(c, namespace.callbacks.Checkpoint)]
        if purpose in _STEPS:
            if any(getattr(saver, "monitor", None) for saver in savers):
                _require_loadable(module, data)
            callbacks, savers = [c for c in callbacks if c not in savers], []
            options |= ONE_BATCH | {"limit_val_batches": int(options.get("limit_val_batches") != 0)}
        if purpose != "run":
            options["logger"] = namespace.loggers.logger.DummyLogger()
        elif options.get("logger") is not False:
            assert folder is not None
            options["logger"] = namespace.loggers.TensorBoardLogger(
                folder.parent, name="", version=folder.name, default_hp_metric=False
            )
        for saver in savers:
            saver.dirpath = folder and str(folder / "checkpoints")  # runs must not share one
        return options | {"default_root_dir": folder, "enable_checkpointing": bool(savers), "callbacks": callbacks}


def _kept(fitted: Fitted, best: str | None, folder: Path) -> str:
    """Saves what the run is scored on, and returns its path within the run's folder."""
    if best is None:
        fitted.trainer.save_checkpoint(folder / "last.ckpt", weights_only=True)
    if fitted.findings.projection_state is not None and fitted.trainer.is_global_zero:
        torch.save(fitted.findings.projection_state, folder / PROJECTION_FILE)
    return "last.ckpt" if best is None else f"checkpoints/{Path(best).relative_to(folder / 'checkpoints').as_posix()}"


def _diverges(trainer: Trainer, module: LightningModule, data: Data) -> bool:
    """Train, and say whether training diverged."""
    try:
        trainer.fit(module, **loaders_for(data, "fit"))
    except (ValueError, RuntimeError) as error:
        # Some losses and metrics raise on NaN. Before the first step, that is a mistake and not divergence.
        if trainer.global_step == 0 or not (has_diverged(module) or re.search(r"(?i)\bnans?\b", str(error))):
            raise
        return True
    return has_diverged(module)


def _require_loadable(*owners: object) -> None:
    """The best checkpoint is loaded with ``weights_only=True``, which would fail only when a run has finished."""
    for name, value in (item for owner in owners for item in getattr(owner, "hparams", {}).items()):
        file = io.BytesIO()
        torch.save(value, file)
        file.seek(0)
        try:
            torch.load(file, weights_only=True)
        except pickle.UnpicklingError as error:
            raise PMHError(
                f"The hyperparameter {name!r} is a {type(value).__name__}, so the best checkpoint could not be loaded "
                f"safely. Make it a plain value, or use `save_hyperparameters(ignore=[{name!r}])`."
            ) from error
