"""How predictions on the deployment's rows agree, which needs no labels."""

import statistics
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from pmh_lightning._core.stored import side_tensors, write_tensors
from pmh_lightning.callbacks.base import StepCallback
from pmh_lightning.errors import PMHError
from pmh_lightning.study.result import Job, StudyResult

AGREEMENTS = {
    "agreement/nuisance": "under the nuisance",
    "agreement/seeds": "between seeds",
    "agreement/erm": "with erm",
}


def predictions_file(folder: Path, is_shifted: bool) -> Path:
    return folder / f"{'shifted_' * is_shifted}predictions.safetensors"


class PredictionKeeper(StepCallback):
    """Writes the predicted classes to ``file``, if there is one: a spawned process could not return them."""

    def __init__(self, file: Path | None) -> None:
        super().__init__()
        self._file = file
        self._classes: list[Tensor] = []

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *args: Any, **kwargs: Any
    ) -> None:
        are_scores = isinstance(outputs, Tensor) and outputs.is_floating_point()
        if not isinstance(outputs, Tensor) or (are_scores and (outputs.ndim < 2 or outputs.shape[1] < 2)):
            raise PMHError("agreement: predict_step must return a tensor of classes, or of a score for each class.")
        self._classes.append((outputs.argmax(dim=1) if are_scores else outputs).flatten().cpu())

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._classes:
            raise PMHError("agreement: predict_dataloader gave no batch. It must hold the deployment's rows.")
        if self._file is not None and trainer.is_global_zero:
            write_tensors(self._file, {"classes": torch.cat(self._classes)})


def add_agreements(result: StudyResult, folder: Path) -> None:
    """To the metrics of each run whose predictions the folder holds."""
    folders = {(run.arm, run.seed): Job(run.arm, run.seed).folder_in(folder) for run in result.runs if not run.diverged}
    plain, shifted = (
        {
            key: found["classes"]
            for key, own in folders.items()
            if (found := side_tensors(predictions_file(own, is_shifted)))
        }
        for is_shifted in (False, True)
    )
    for run in result.runs:
        if (key := (run.arm, run.seed)) not in plain:
            continue
        others = {
            "agreement/nuisance": [shifted[key]] if key in shifted else [],
            "agreement/seeds": [plain[other] for other in plain if other[0] == run.arm and other != key],
            "agreement/erm": [plain[erm]] if (erm := ("erm", run.seed)) in plain and erm != key else [],
        }
        for name, classes in others.items():
            if classes:
                run.metrics[name] = statistics.fmean(float((c == plain[key]).double().mean()) for c in classes)
