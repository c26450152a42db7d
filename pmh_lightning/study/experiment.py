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
from typing import Any, Literal

import pytorch_lightning
import torch
from lightning import pytorch as lightning_pytorch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.utils.data import DataLoader

from pmh_lightning.callbacks import Projection
from pmh_lightning.callbacks.sandbox import attributes_kept
from pmh_lightning.errors import PMHError, PMHWarning
from pmh_lightning.estimate import Outlook
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.study import scores
from pmh_lightning.study.arms import Arms
from pmh_lightning.study.assessment import Assessment, Findings
from pmh_lightning.study.callbacks import DeploymentShift, Supervisor, WholeSetMonitor, has_diverged
from pmh_lightning.study.identity import describe, describe_trainer
from pmh_lightning.study.result import METRICS, Run

Data = LightningDataModule | tuple[DataLoader[Any], ...] | None
Logged = Mapping[str, float]
Split = Literal["test", "val"]

_QUIET = {"enable_progress_bar": False, "enable_model_summary": False}
_TRIAL = {"limit_val_batches": 1, "limit_test_batches": 1, "min_epochs": None, "min_steps": None}
_VALID_DATA = "Return a LightningDataModule, or loaders as (train, test) or (train, val, test)."


@dataclass(frozen=True)
class Trial:
    """What one step of each arm, and one batch of evaluation, showed."""

    score: str
    higher_is_better: bool
    settings: dict[str, Any]
    fingerprint: list[float]
    outlook: Outlook | None
    trainer: Trainer


@dataclass(frozen=True)
class _Fitted:
    arm: str
    module: LightningModule
    data: Data
    trainer: Trainer
    diverged: bool
    findings: Findings


@dataclass(frozen=True)
class Experiment:
    """Everything that the runs of a study share."""

    module: Callable[[], LightningModule]
    data: Callable[[], Data]
    arms: Arms
    shift: Nuisance | None
    over_shifts: scores.OverShifts
    shifted_data: Callable[[], Data] | None
    trainer: Mapping[str, Any]
    split: Split

    def try_out(self, arms: list[str], score: str | None, higher_is_better: bool | None) -> Trial:
        """Meets in seconds the errors that would otherwise end the study hours in."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PMHWarning)  # one step is not a run
            for arm in arms:
                if arm != "erm":
                    self._fit(arm, 0, None, None)
            fitted = self._fit("erm", 0, None, None)
            clean, shifted = self._evaluate(fitted, 0, None, is_trial=True)
        module, data = fitted.module, fitted.data
        own = {name: value for name, value in clean.items() if name not in self._geometry_names().values()}
        score = scores.score_name(score, own, "test_step" if self.split == "test" else "validation_step")
        higher_is_better = scores.direction_of(score) if higher_is_better is None else higher_is_better
        measured = self._measured(clean, shifted, score, higher_is_better)
        settings = {
            "module": {"class": type(module).__name__, "parameters": sum(p.numel() for p in module.parameters())}
            | describe(module.hparams),
            "data": {"class": type(data).__name__} | describe(getattr(data, "hparams", {})),
            "nuisance": describe(self.arms.nuisance),
            "shift": self._shift_in_words(shifted),
            "pmh": describe(self.arms.pmh),
            "baselines": describe(self.arms.baselines),
            "trainer": describe_trainer(self.trainer),
            "split": self.split,
        }
        fingerprint = [measured[name] for name in ("drift", "tdi", "clean", "shifted")]
        return Trial(score, higher_is_better, settings, fingerprint, fitted.findings.outlook, fitted.trainer)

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
                clean, shifted = self._evaluate(fitted, seed, best or None, is_trial=False)
                measured = self._measured(clean, shifted, trial.score, trial.higher_is_better)
                if all(map(math.isfinite, measured.values())):
                    metrics = dict(measured)
        ours = dict.fromkeys(str(warning.message) for warning in caught if warning.category is PMHWarning)
        return Run(arm, seed, metrics, seconds, diverged=metrics["clean"] is None, warnings=list(ours))

    def _fit(self, arm: str, seed: int, folder: Path | None, report: Callable[[float], None] | None) -> _Fitted:
        """Without a folder, for one step."""
        seed_everything(seed, workers=True, verbose=False)
        data = self.data()
        seed_everything(seed, workers=True, verbose=False)
        module = self.module()
        namespace = _namespace(module)
        options = self._options() | _QUIET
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
                estimates_at_end=self.shift is None and (folder is not None or arm == "erm"),
            )
            callbacks += [assessment, self.arms.callback(arm), Supervisor(report, is_trial=folder is None)]
            trainer = _trainer(module, options | {"callbacks": callbacks})
            diverged = _diverges(trainer, module, data, is_trial=folder is None)
            return _Fitted(arm, module, data, trainer, diverged, assessment.findings())

    def _evaluate(
        self, fitted: _Fitted, seed: int, checkpoint: str | None, *, is_trial: bool
    ) -> tuple[Logged, Logged | None]:
        """What the module logs without and with the shift. The second is None if the data has shifts of its own."""

        module, data = fitted.module, fitted.data

        def logged(data: Data, callbacks: list[Any]) -> list[Logged]:
            if isinstance(projection := self.arms.callback(fitted.arm), Projection):
                assert fitted.findings.projection_state is not None
                projection.load_state_dict(fitted.findings.projection_state)
                callbacks = [projection, *callbacks]
            options = self._options() | _QUIET | {"enable_checkpointing": False}
            options["logger"] = _namespace(module).loggers.logger.DummyLogger()  # some modules write to theirs
            options |= {"callbacks": callbacks, "use_distributed_sampler": False} | (_TRIAL if is_trial else {})
            trainer = _trainer(module, options)
            seed_everything(seed, workers=True, verbose=False)
            evaluate = trainer.test if self.split == "test" else trainer.validate
            with attributes_kept(module.modules()):  # a module that is tested once need not reset its metrics
                results = evaluate(
                    module, ckpt_path=checkpoint, verbose=False, weights_only=True, **_loaders(data, self.split)
                )
            if not results:
                raise PMHError(f"A study needs a {self.split} loader, and there is none. Give one.")
            return results

        encoder, layers, inject = self.arms.names
        shift = self.shift or fitted.findings.nuisance
        assert shift is not None
        results = logged(data, [WholeSetMonitor(shift, encoder=encoder, layers=layers, inject=inject, seed=seed)])
        clean = scores.joined(results)
        if self.shifted_data is not None:
            return clean, scores.joined(logged(self.shifted_data(), []))
        if self.shift is None and len(results) > 1:
            return clean, None
        return clean, scores.joined(logged(data, [DeploymentShift(shift, encoder, inject, seed)]))

    def _measured(self, clean: Logged, shifted: Logged | None, score: str, higher_is_better: bool) -> dict[str, float]:
        by_shift = scores.by_shift(score, clean)
        if shifted is None and not by_shift:
            raise PMHError(
                f"There are several {self.split} loaders, so all but the first are taken as shifts, but nothing is "
                f"logged as '{score}/SHIFT'. Log the score for each loader, or name a nuisance as shift."
            )
        values = list(by_shift.values())
        under_shift = scores.over_shifts(self.over_shifts, values, higher_is_better) if not shifted else shifted[score]
        measured = {"clean": clean[score], "shifted": under_shift}
        measured |= {name: clean[key] for name, key in self._geometry_names().items() if key in clean}
        return measured | {f"shifted/{name}": value for name, value in by_shift.items()}

    def _geometry_names(self) -> dict[str, str]:
        return {name: f"{self.split}/{name}" for name in ("drift", "tdi", "layout_tdi")}

    def _shift_in_words(self, shifted: Logged | None) -> Any:
        if shifted is None:
            return f"the {self.over_shifts} of the data's own shifts"
        return describe(self.shift or self.arms.nuisance) if self.shifted_data is None else "a second data set"

    def _options(self) -> dict[str, Any]:
        """Callbacks and strategies keep state, so each Trainer gets its own."""
        return copy.deepcopy(dict(self.trainer))


def _diverges(trainer: Trainer, module: LightningModule, data: Data, *, is_trial: bool) -> bool:
    """Trains."""
    try:
        trainer.fit(module, **_loaders(data, "fit"))
    except (ValueError, RuntimeError) as error:
        # Some losses and metrics raise on NaN. In a trial's one step, that is a mistake and not divergence.
        if is_trial or not (has_diverged(module) or re.search(r"(?i)\bnans?\b", str(error))):
            raise
        return True
    return has_diverged(module)


def _namespace(module: object) -> Any:
    for namespace in (lightning_pytorch, pytorch_lightning):
        if isinstance(getattr(module, "_orig_mod", module), namespace.LightningModule):
            return namespace
    raise PMHError(f"module: the factory returned {type(module).__name__}, but it must return a LightningModule.")


def _trainer(module: LightningModule, options: dict[str, Any]) -> Trainer:
    try:
        return _namespace(module).Trainer(**options)
    except (ValueError, TypeError, MisconfigurationException) as error:
        raise PMHError(f"trainer: {error}") from error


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


def _loaders(data: Data, stage: str) -> dict[str, Any]:
    if not isinstance(data, tuple | list):
        if data is not None and not hasattr(data, "prepare_data"):
            raise PMHError(f"data: the factory returned {type(data).__name__}. {_VALID_DATA}")
        return {"datamodule": data}
    if len(data) not in (2, 3):
        raise PMHError(f"data: the factory returned {len(data)} loaders. {_VALID_DATA}")
    train, *val, test = data
    if stage == "fit":
        return {"train_dataloaders": train, "val_dataloaders": val[0] if val else None}
    return {"dataloaders": test if stage == "test" else val}
