"""How far each score, and each difference that matters, depends on which samples happened to be scored."""

from pathlib import Path

import torch
from torch import Tensor

from pmh_lightning._probing.row_scores import standard_error
from pmh_lightning._storage.files import side_tensors
from pmh_lightning.study.result import Job, StudyResult

ROWS_FILE = "rows.safetensors"
_METRICS = ("clean", "shifted", "val/clean", "val/shifted")


def add_row_errors(result: StudyResult, folder: Path) -> None:
    """For the arms of which every run kept the score of each sample."""
    if result.folds:  # each run has other test samples, so the spread over runs covers their choice
        return
    kept: dict[str, list[dict[str, Tensor]]] = {}
    for run in result.runs:
        if not run.diverged:
            kept.setdefault(run.arm, []).append(side_tensors(Job(run.arm, run.seed).folder_in(folder) / ROWS_FILE))
    # The arms that the others are compared with.
    references = [arm for arm in kept if arm in ("matched", result._trusted) or result._record(arm).is_plain]
    for metric in _METRICS:
        rows = {
            arm: torch.stack([run[metric] for run in runs]).mean(dim=0)
            for arm, runs in kept.items()
            if all(metric in run and run[metric].shape == runs[0][metric].shape for run in runs)
        }
        differences = {
            f"{reference}-{arm}": rows[reference] - own
            for reference in references
            for arm, own in rows.items()
            if reference in rows and arm != reference and own.shape == rows[reference].shape
        }
        result.row_errors[metric] = {name: standard_error(scores) for name, scores in (rows | differences).items()}
