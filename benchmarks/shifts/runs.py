"""One pair in one regime, by the commands that a user would type."""

import contextlib
import copy
import io
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
from safetensors.numpy import load_file

from benchmarks.shifts import peer
from benchmarks.shifts.data import Domain, Pair
from pmh_lightning import cli
from pmh_lightning.study import Recommendation, StudyResult
from pmh_lightning.study.data_card import DataCard
from pmh_lightning.study.judging.agreement import add_agreements
from pmh_lightning.study.judging.recommendation import TRUSTED


@dataclass(frozen=True)
class Regime:
    """So many of each class's rows in the deployment file keep their ``labels``. The other labels only score."""

    labels: int
    options: tuple[str, ...]


REGIMES = {
    "no_labels": Regime(0, ("--seeds", "3")),
    # Of those labels, two a class train, and the rest are the study's validation and test rows.
    "five_labels": Regime(5, ("--seeds", "1", "--data.train_share", "0.4")),
}


def measure(pair: Pair, regime: str, data: Path, work: Path, options: list[str]) -> dict[str, Any]:
    """Accuracies in %, on the deployment's rows whose labels the study never saw."""
    source, (x, y) = pair.read(data, work / "domains")
    is_given = pd.Series(y).groupby(y).cumcount().to_numpy() < REGIMES[regime].labels
    folder = work / regime / pair.name
    folder.mkdir(parents=True, exist_ok=True)
    _table(source).to_parquet(folder / "source.parquet", index=False)
    deployment = _table((x, y)).assign(label=lambda table: table["label"].where(is_given))
    deployment.dropna(axis="columns", how="all").to_parquet(folder / "deployment.parquet", index=False)

    start = time.process_time()
    options = ["--label", "label", *REGIMES[regime].options, *options]
    _pmh("study", folder / "source.parquet", folder / "deployment.parquet", "--out", folder / "study", *options)
    seconds = time.process_time() - start
    shutil.rmtree(folder / "model", ignore_errors=True)
    _pmh("export", folder / "study", "--out", folder / "model")
    _pmh("predict", folder / "model", folder / "deployment.parquet", "--out", folder / "model" / "predictions.csv")

    def accuracy(names: Any) -> float:
        return 100 * float(np.mean((np.asarray(names) == _names(y))[~is_given]))

    result, card = StudyResult.load(folder / "study"), DataCard.load(folder / "study")
    assert card is not None
    assert result.preflight is not None
    assert result.recommendation is not None
    classes = np.array(card.classes)

    def accuracy_of(arm: str, seed: int) -> float:
        predicted = load_file(folder / "study" / "runs" / f"{arm}-{seed}" / "predictions.safetensors")
        return accuracy(classes[predicted["classes"]])

    scores = {arm: fmean(accuracy_of(arm, seed) for seed in seeds) for arm, seeds in result.values("clean").items()}
    scores["recommended"] = accuracy(pd.read_csv(folder / "model" / "predictions.csv")["prediction"])
    agreements = {arm: round(found.mean, 3) for arm, found in result.means("agreement/arms").items() if found}
    if not is_given.any() and TRUSTED in scores:  # with other arms it is a side experiment
        chosen = _among_networks(result, folder / "study")
        scores["among_networks"] = accuracy_of(chosen.arm, chosen.seed)
        scores |= {name: accuracy(_names(found)) for name, found in peer.predictions(source, x).items()}
    return {
        "recommended": result.recommendation.arm,
        "accuracy": {name: round(score, 2) for name, score in scores.items()},
        "agreement": agreements,
        "preflight": result.preflight.status,
        "checks": {c.name: round(min(c.value, 1e6), 3) for c in result.preflight.checks if c.value is not None},
        "seconds": round(seconds),
    }


def _among_networks(result: StudyResult, folder: Path) -> Recommendation:
    """What the study would recommend without the arms for tables, as it must for images."""
    networks = replace(result, runs=[copy.deepcopy(run) for run in result.runs if not run.model])
    add_agreements(networks, folder)
    assert networks.recommendation is not None
    return networks.recommendation


def _names(classes: np.ndarray) -> np.ndarray:
    return np.char.add("class_", classes.astype(str))


def _table(domain: Domain) -> pd.DataFrame:
    return pd.concat([pd.DataFrame(domain[0]).add_prefix("x"), pd.Series(_names(domain[1]), name="label")], axis=1)


def _pmh(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        cli.main(list(map(str, arguments)))
