"""How predictions on the deployment's samples agree, which needs no labels."""

import statistics
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from pmh_lightning._engine import StepCallback
from pmh_lightning._storage.files import side_tensors, write_tensors
from pmh_lightning.errors import PMHError
from pmh_lightning.study.result import Job, StudyResult

#: Predictions by arm and seed.
ByRun = dict[tuple[str, int], Tensor]

#: The share of the deployment's samples that get the class which a run gives most often.
COMMONEST_ANSWER = "commonest_answer"
AGREEMENTS = {
    "agreement/nuisance": "under the nuisance",
    "agreement/seeds": "between seeds",
    "agreement/erm": "with plain training",
    "agreement/arms": "with the other arms (κ)",
}


def predictions_file(folder: Path, is_shifted: bool) -> Path:
    return folder / f"{'shifted_' * is_shifted}predictions.safetensors"


class PredictionKeeper(StepCallback):
    """Writes the predictions to ``file``, if there is one: a spawned process could not return them."""

    def __init__(self, file: Path | None) -> None:
        super().__init__()
        self._file = file
        self._predicted: list[Tensor] = []

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *args: Any, **kwargs: Any
    ) -> None:
        if not isinstance(outputs, Tensor) or not outputs.ndim:
            raise PMHError(
                "`agreement`: `predict_step` must return a tensor of classes, of a score for each class, or of "
                "quantities."
            )
        are_scores = outputs.is_floating_point() and outputs.ndim > 1 and outputs.shape[1] > 1
        self._predicted.append((outputs.argmax(dim=1) if are_scores else outputs).flatten().cpu())

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._predicted:
            raise PMHError("`agreement`: `predict_dataloader` gave no batch. It must hold the deployment's samples.")
        if self._file is not None and trainer.is_global_zero:
            predicted = torch.cat(self._predicted)
            write_tensors(self._file, {"quantities" if predicted.is_floating_point() else "classes": predicted})


def add_agreements(result: StudyResult, folder: Path) -> None:
    """To the metrics of each run whose predictions the folder holds."""
    add_agreements_of(result, predictions_in(result, folder), predictions_in(result, folder, is_shifted=True))


def add_agreements_of(result: StudyResult, plain: ByRun, shifted: ByRun) -> None:
    """``shifted`` are the predictions under the nuisance."""
    for run in result.runs:
        key, erm = (run.arm, run.seed), ("erm", run.seed)
        if key not in plain:
            continue
        if not plain[key].is_floating_point():
            run.metrics[COMMONEST_ANSWER] = int(plain[key].unique(return_counts=True)[1].max()) / len(plain[key])
        others = {
            "agreement/nuisance": [shifted[key]] if key in shifted else [],
            "agreement/seeds": [plain[other] for other in plain if other[0] == run.arm and other != key],
            "agreement/erm": [plain[erm]] if erm in plain and erm != key else [],
        }
        for name, predictions in others.items():
            if predictions:
                run.metrics[name] = agreement(plain[key], predictions)
        voters = {arm for arm, _ in plain if arm != run.arm and not result._record(arm).is_control}
        votes = [statistics.fmean(beyond_chance(plain[key], plain[o]) for o in plain if o[0] == arm) for arm in voters]
        if votes:
            run.metrics["agreement/arms"] = statistics.fmean(sorted(votes))


def beyond_chance(own: Tensor, other: Tensor) -> float:
    """Cohen's κ or, for quantities, Lin's concordance. Either is 0 for a model that always gives one answer."""
    observed = agreement(own, [other])
    if own.is_floating_point():
        return observed
    classes, places = torch.cat([own, other]).unique(return_inverse=True)
    first, second = (half.bincount(minlength=len(classes)).double() / len(own) for half in places.chunk(2))
    by_chance = float(first @ second)
    return (observed - by_chance) / (1 - by_chance) if by_chance < 1 else 0.0


def predictions_in(result: StudyResult, folder: Path, is_shifted: bool = False) -> ByRun:
    """By arm and seed, for the runs whose predictions the folder holds."""
    files = {
        (run.arm, run.seed): predictions_file(Job(run.arm, run.seed).folder_in(folder), is_shifted)
        for run in result.runs
        if not run.diverged
    }
    return {key: tensor for key, file in files.items() for tensor in side_tensors(file).values()}


def agreement(own: Tensor, others: list[Tensor]) -> float:
    """The mean share of samples with the same class or, for quantities, the mean of Lin's concordance."""
    if not own.is_floating_point():
        return statistics.fmean(float((other == own).double().mean()) for other in others)
    a, b = own.double(), torch.stack(others).double()
    if_unrelated = a.var(correction=0) + b.var(dim=1, correction=0) + (a.mean() - b.mean(dim=1)).square()
    return float((1 - (a - b).square().mean(dim=1) / if_unrelated.clamp_min(1e-300)).mean())
