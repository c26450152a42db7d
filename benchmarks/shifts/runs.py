"""One pair in one regime, by the commands that a user would type."""

import contextlib
import io
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from safetensors.numpy import load_file

from benchmarks.shifts import peer
from benchmarks.shifts.data import Domain, Pair
from pmh_lightning import cli
from pmh_lightning.study import StudyResult
from pmh_lightning.study.data_card import DataCard

#: How many of each class's rows in the deployment file keep their label. The other labels only score.
REGIMES = {"no_labels": 0, "five_labels": 5}
#: Of those labels, two a class train, and the rest are the study's validation and test rows.
_TRAIN_SHARE = "0.4"
#: Those of a default study, less the three controls of PMH's direction, which nobody would deploy.
_ARMS = [
    *("erm", "augment", "matched", "projection", "augment_full", "self_training"),
    *("constant", "linear", "boosting", "own_scale", "matched_linear", "projected_linear", "adapted", "adapted_no_pmh"),
]
_ARMS_FOR_LABELS = ["labelled", "own_scale_labelled", "labelled_only"]


def measure(pair: Pair, regime: str, data: Path, work: Path, seeds: int, options: list[str]) -> dict[str, Any]:
    """Accuracies in %, on the deployment's rows whose labels the study never saw."""
    source, (x, y) = pair.read(data, work / "domains")
    is_given = pd.Series(y).groupby(y).cumcount().to_numpy() < REGIMES[regime]
    folder = work / regime / pair.name
    folder.mkdir(parents=True, exist_ok=True)
    _table(source).to_parquet(folder / "source.parquet", index=False)
    deployment = _table((x, y)).assign(label=lambda table: table["label"].where(is_given))
    deployment.dropna(axis="columns", how="all").to_parquet(folder / "deployment.parquet", index=False)

    start = time.process_time()
    for_labels = [*_ARMS_FOR_LABELS, "--data.train_share", _TRAIN_SHARE] if REGIMES[regime] else []
    options = ["--label", "label", "--seeds", str(seeds), "--arms", *_ARMS, *for_labels, *options]
    _pmh("study", folder / "source.parquet", folder / "deployment.parquet", "--out", folder / "study", *options)
    seconds = time.process_time() - start
    shutil.rmtree(folder / "model", ignore_errors=True)
    _pmh("export", folder / "study", "--out", folder / "model")
    _pmh("predict", folder / "model", folder / "deployment.parquet", "--out", folder / "model" / "predictions.csv")

    def accuracy(names: Any) -> float:
        return 100 * float(np.mean((np.asarray(names) == _names(y))[~is_given]))

    result, card = StudyResult.load(folder / "study"), DataCard.load(folder / "study")
    by_arm: dict[str, list[float]] = {}
    for run in result.runs:
        predicted = load_file(folder / "study" / "runs" / f"{run.arm}-{run.seed}" / "predictions.safetensors")
        by_arm.setdefault(run.arm, []).append(accuracy(np.array(card.classes)[predicted["classes"]]))
    scores = {arm: np.mean(values) for arm, values in by_arm.items()}
    scores["recommended"] = accuracy(pd.read_csv(folder / "model" / "predictions.csv")["prediction"])
    if not is_given.any() and "adapted" in scores:  # with other arms it is a side experiment
        scores |= {name: accuracy(_names(classes)) for name, classes in peer.predictions(source, x).items()}
    return {
        "recommended": result.recommendation.arm,
        "accuracy": {name: round(float(score), 2) for name, score in scores.items()},
        "agreement": {arm: round(found.mean, 3) for arm, found in result.means("agreement/arms").items() if found},
        "checks": {c.name: round(min(c.value, 1e6), 3) for c in result.preflight.checks if c.value is not None},
        "seeds": seeds,
        "seconds": round(seconds),
    }


def _names(classes: np.ndarray) -> np.ndarray:
    return np.char.add("class_", classes.astype(str))


def _table(domain: Domain) -> pd.DataFrame:
    return pd.concat([pd.DataFrame(domain[0]).add_prefix("x"), pd.Series(_names(domain[1]), name="label")], axis=1)


def _pmh(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        cli.main(list(map(str, arguments)))
