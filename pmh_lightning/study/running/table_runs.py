"""Fits, scores and stores an arm that needs no Trainer."""

import math
import time
from pathlib import Path

import torch
from torch import Tensor

from pmh_lightning._portable import MODEL_FILE, Stage, save
from pmh_lightning._probing.row_scores import Answers
from pmh_lightning._storage.files import write_tensors
from pmh_lightning.study.judging.agreement import predictions_file
from pmh_lightning.study.judging.rows import ROWS_FILE
from pmh_lightning.study.result import METRICS, Job, Run
from pmh_lightning.study.tables.arms import TABLE_ARMS
from pmh_lightning.study.tables.sides import Labelled, Sides, Splits

_ROWS_AT_ONCE = 8192


def run_table_arm(name: str, splits: Splits, split: str, study: Path) -> Run:
    """One fit is scored on the validation samples. A second learns from those too, and is tested and kept."""
    arm, folder, start = TABLE_ARMS[name], Job(name, 0).folder_in(study), time.perf_counter()

    def answers(model: Stage, sides: Sides, scored: dict[str, Labelled]) -> dict[str, Answers]:
        models = {"clean": arm.at_home(model, sides), "shifted": model}
        return {key: found for key, (x, y) in scored.items() if (found := Answers.of(_outputs(models[key], x), y))}

    model = arm.fit(splits.training)
    tested = validated = answers(model, splits.training, splits.val)
    if split == "test":
        model = arm.fit(sides := splits.all_but_test)
        tested = answers(model, sides, splits.test)
    seconds = time.perf_counter() - start
    named = tested | {f"val/{key}": found for key, found in validated.items()}
    rows = {key: next(found.row_scores()) for key, found in named.items()}
    # In single precision, as a module logs it, so that the same samples right give the same score.
    metrics = {key: float(scores.mean().float()) for key, scores in rows.items()}
    outputs = _outputs(model, splits.predicted)
    if not outputs.isfinite().all() or not all(map(math.isfinite, metrics.values())):
        return Run(name, 0, dict.fromkeys(METRICS), seconds, diverged=True)
    predicted = {"classes": outputs.argmax(dim=1)} if splits.training.classes else {"quantities": outputs[:, 0]}
    write_tensors(predictions_file(folder, is_shifted=False), predicted)
    write_tensors(folder / ROWS_FILE, rows)
    save(model, folder / MODEL_FILE)
    uneven = tested["shifted"].for_uneven_classes() if "shifted" in tested else {}
    return Run(name, 0, {**dict.fromkeys(METRICS), **metrics, **uneven}, seconds, model=MODEL_FILE)


@torch.no_grad()
def _outputs(model: Stage, x: Tensor) -> Tensor:
    """Samples that are not a table's have no columns, and a constant needs one to count them by."""
    return torch.cat([model(rows) for rows in (x if x.shape[1] else torch.zeros(len(x), 1)).split(_ROWS_AT_ONCE)])
