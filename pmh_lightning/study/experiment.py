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
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything

from pmh_lightning import scores
from pmh_lightning.errors import PMHError, PMHWarning
from pmh_lightning.estimate import Outlook
from pmh_lightning.nuisance.controls import ARMS
from pmh_lightning.study.arms import Arms
from pmh_lightning.study.assessment import Assessment, Findings
from pmh_lightning.study.callbacks import Supervisor, has_diverged
from pmh_lightning.study.data import Data, loaders_for
from pmh_lightning.study.evaluation import Evaluation, Fitted
from pmh_lightning.study.identity import describe, describe_trainer
from pmh_lightning.study.result import METRICS, Run
from pmh_lightning.trainers import QUIET, namespace_of, trainer_for

_TRIAL = {"limit_val_batches": 1, "limit_test_batches": 1, "min_epochs": None, "min_steps": None}


@dataclass(frozen=True)
class Trial:
    """What one step of each arm, and one batch of evaluation, showed."""

    score: str
    higher_is_better: bool
    settings: dict[str, Any]
    fingerprint: list[float]
    findings: Findings
    #: By arm, a few training inputs under its perturbation.
    samples: dict[str, torch.Tensor]
    trainer: Trainer


@dataclass(frozen=True)
class Experiment:
    """Everything that the runs of a study share."""

    module: Callable[[], LightningModule]
    data: Callable[[], Data]
    arms: Arms
    trainer: Mapping[str, Any]
    evaluation: Evaluation

    def try_out(self, arms: list[str], score: str | None, higher_is_better: bool | None) -> Trial:
        """Meets in seconds the errors that would otherwise end the study hours in."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PMHWarning)  # one step is not a run
            samples = {arm: self._fit(arm, 0, None, None).findings.sample for arm in arms if arm != "erm"}
            fitted = self._fit("erm", 0, None, None)
            logged = self.evaluation.run(fitted, 0, {**self.trainer, **_TRIAL}, None, is_trial=True)
        module, data, samples["erm"] = fitted.module, fitted.data, fitted.findings.sample
        score = self.evaluation.score_name(score, logged)
        higher_is_better = scores.direction_of(score) if higher_is_better is None else higher_is_better
        measured = self.evaluation.metrics(logged, score, higher_is_better)
        settings = {
            "module": {"class": type(module).__name__, "parameters": sum(p.numel() for p in module.parameters())}
            | describe(module.hparams),
            "data": {"class": type(data).__name__} | describe(getattr(data, "hparams", {})),
            "nuisance": describe(self.arms.nuisance),
            "shift": self.evaluation.shift_in_words(logged),
            "pmh": describe(self.arms.pmh),
            "baselines": describe(self.arms.baselines),
            "trainer": describe_trainer(self.trainer),
            "split": self.evaluation.split,
        }
        fingerprint = [measured[name] for name in ("drift", "tdi", "clean", "shifted")]
        shown = {arm: sample for arm, sample in samples.items() if sample is not None}
        return Trial(score, higher_is_better, settings, fingerprint, fitted.findings, shown, fitted.trainer)

    def preflight(self) -> Outlook:
        if (outlook := self._fit("erm", 0, None, None).findings.outlook) is None:
            raise PMHError("The training data gave no batch, so there is nothing to check.")
        return outlook

    def run(self, arm: str, seed: int, trial: Trial, folder: Path, report: Callable[[float], None]) -> Run:
        start = time.perf_counter()
        metrics: dict[str, float | None] = dict.fromkeys(METRICS)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", PMHWarning)
            fitted = self._fit(arm, seed, folder, report)
            seconds, trainer = time.perf_counter() - start - fitted.findings.seconds, fitted.trainer
            if not fitted.diverged:
                chooser: Any = trainer.checkpoint_callback
                best = chooser.best_model_path if getattr(chooser, "monitor", None) else None
                if not best:
                    trainer.save_checkpoint(folder / "last.ckpt", weights_only=True)
                logged = self.evaluation.run(fitted, seed, self.trainer, best or None, is_trial=False)
                measured = self.evaluation.metrics(logged, trial.score, trial.higher_is_better)
                if all(math.isfinite(measured[name]) for name in METRICS):
                    metrics = {name: value for name, value in measured.items() if math.isfinite(value)}
        ours = dict.fromkeys(str(warning.message) for warning in caught if warning.category is PMHWarning)
        return Run(arm, seed, metrics, seconds, diverged=metrics["clean"] is None, warnings=list(ours))

    def _fit(self, arm: str, seed: int, folder: Path | None, report: Callable[[float], None] | None) -> Fitted:
        """Without a folder, for one step."""
        seed_everything(seed, workers=True, verbose=False)
        data = self.data()
        seed_everything(seed, workers=True, verbose=False)
        module = self.module()
        if (namespace := namespace_of(module)) is None:
            raise PMHError(
                f"module: the factory returned {type(module).__name__}, but it must return a LightningModule."
            )
        options = copy.deepcopy(dict(self.trainer)) | QUIET  # callbacks and strategies keep state
        given = options.pop("callbacks", None) or []
        callbacks = list(given) if isinstance(given, list | tuple) else [given]
        if folder is None:
            if any(isinstance(c, namespace.callbacks.Checkpoint) and getattr(c, "monitor", None) for c in callbacks):
                _require_loadable(module, data)
            callbacks = [c for c in callbacks if not isinstance(c, namespace.callbacks.Checkpoint)]
            options |= _TRIAL | {"limit_val_batches": int(options.get("limit_val_batches") != 0)}
            options["logger"] = namespace.loggers.logger.DummyLogger()
        elif options.get("logger") is not False:
            options["logger"] = namespace.loggers.TensorBoardLogger(
                folder.parent, name="", version=folder.name, default_hp_metric=False
            )
        options["default_root_dir"] = folder
        options["enable_checkpointing"] = any(isinstance(c, namespace.callbacks.Checkpoint) for c in callbacks)
        callbacks = [c for c in callbacks if not isinstance(c, namespace.callbacks.ProgressBar)]
        with tempfile.TemporaryDirectory() as scratch:
            assessment = Assessment(
                self.arms.nuisance,
                self.arms.names,
                Path(scratch, "findings.pt"),
                runs_preflight=folder is None and arm == "erm",
                keeps_sample=folder is None and arm in ARMS,
                estimates_at_end=self.evaluation.shift is None and (folder is not None or arm == "erm"),
            )
            callbacks += [assessment, self.arms.callback(arm), Supervisor(report, is_trial=folder is None)]
            trainer = trainer_for(module, options | {"callbacks": callbacks})
            diverged = _diverges(trainer, module, data, is_trial=folder is None)
            return Fitted(arm, module, data, trainer, diverged, assessment.findings())


def _diverges(trainer: Trainer, module: LightningModule, data: Data, *, is_trial: bool) -> bool:
    """Trains."""
    try:
        trainer.fit(module, **loaders_for(data, "fit"))
    except (ValueError, RuntimeError) as error:
        # Some losses and metrics raise on NaN. In a trial's one step, that is a mistake and not divergence.
        if is_trial or not (has_diverged(module) or re.search(r"(?i)\bnans?\b", str(error))):
            raise
        return True
    return has_diverged(module)


def _require_loadable(*owners: object) -> None:
    """The best checkpoint is loaded with ``weights_only=True``, which would fail only when a run has finished."""
    for name, value in (item for owner in owners for item in getattr(owner, "hparams", {}).items()):
        torch.save(value, file := io.BytesIO())
        file.seek(0)
        try:
            torch.load(file, weights_only=True)
        except pickle.UnpicklingError as error:
            raise PMHError(
                f"The hyperparameter {name!r} is a {type(value).__name__}, so the best checkpoint could not be loaded "
                f"safely. Make it a plain value, or use save_hyperparameters(ignore=[{name!r}])."
            ) from error
