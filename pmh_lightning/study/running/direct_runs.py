"""Fits, scores and stores an arm that needs no Trainer."""

import math
import time
from pathlib import Path

import torch
from torch import Tensor

from pmh_lightning._probing.row_scores import Answers
from pmh_lightning._storage.files import write_tensors
from pmh_lightning._storage.models import MODEL_FILE, save
from pmh_lightning._storage.stages import Stage
from pmh_lightning.arms.arm import DirectArm
from pmh_lightning.arms.samples import Labelled, Splits
from pmh_lightning.study.judging.agreement import predictions_file
from pmh_lightning.study.judging.rows import ROWS_FILE
from pmh_lightning.study.result import METRICS, Job, Run

_ROWS_AT_ONCE = 8192


def run_direct_arm(arm: DirectArm, splits: Splits, split: str, study: Path) -> Run:
    """One model is fitted, to the samples that the networks learn from, and it is both scored and exported."""
    folder, start = Job(arm.name, 0).folder_in(study), time.perf_counter()
    fit = arm.fit(splits.training)
    seconds = time.perf_counter() - start
    validated = _answers(fit.model, splits.val)
    tested = _answers(fit.model, splits.test) if split == "test" else validated
    named = tested | {f"val/{key}": found for key, found in validated.items()}
    rows = {key: next(found.row_scores()) for key, found in named.items()}
    # In single precision, as a module logs it, so that the same samples right give the same score.
    metrics = {key: float(scores.mean().float()) for key, scores in rows.items()}
    outputs = _outputs(fit.model, splits.predicted)
    if not outputs.isfinite().all() or not all(map(math.isfinite, metrics.values())):
        return Run(arm.name, 0, dict.fromkeys(METRICS), seconds, diverged=True)
    predicted = {"classes": outputs.argmax(dim=1)} if splits.training.classes else {"quantities": outputs[:, 0]}
    write_tensors(predictions_file(folder, is_shifted=False), predicted)
    write_tensors(folder / ROWS_FILE, rows)
    save(fit.model, folder / MODEL_FILE)
    uneven = tested["shifted"].for_uneven_classes() if "shifted" in tested else {}
    return Run(
        arm.name,
        0,
        {**dict.fromkeys(METRICS), **metrics, **uneven},
        seconds,
        model=MODEL_FILE,
        finding=fit.finding,
        shares=fit.shares,
        is_like_source=fit.is_like_source,
    )


def _answers(model: Stage, scored: dict[str, Labelled]) -> dict[str, Answers]:
    found = {key: Answers.of(_outputs(model, x), y) for key, (x, y) in scored.items()}
    return {key: answers for key, answers in found.items() if answers is not None}


@torch.no_grad()
def _outputs(model: Stage, x: Tensor) -> Tensor:
    return torch.cat([model(rows) for rows in x.split(_ROWS_AT_ONCE)])
