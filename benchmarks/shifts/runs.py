"""One pair in one regime, by the commands that a user would type."""

import contextlib
import copy
import io
import shutil
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from safetensors.numpy import load_file

from benchmarks.shifts.data import Domain, Pair
from benchmarks.shifts.regimes import REGIMES, Case, NewRows
from pmh_lightning import cli, load_model
from pmh_lightning.domains.card import DataCard
from pmh_lightning.domains.tables.arms import TABLE_ARMS
from pmh_lightning.study import Recommendation, StudyResult
from pmh_lightning.study.judging.agreement import add_agreements

#: Of the arms without a Trainer, those that apply with and without deployment labels.
_REFITTED = [arm.name for arm in TABLE_ARMS if "labelled" not in arm.name]


def measure(pair: Pair, regime: str, data: Path, work: Path, options: list[str]) -> dict[str, Any]:
    """Scores in %, on rows whose labels the study never saw: the accuracy, or the share of variance explained."""
    kind, folder = REGIMES[regime], work / regime / pair.name
    case = kind.case(pair.name, *pair.read(data, work / "domains"))
    start = time.process_time()
    result = _study(case, folder, [*kind.options, *options])
    assert result.recommendation is not None
    found = {"recommended": result.recommendation.arm, "seconds": round(time.process_time() - start)}
    arms = dict.fromkeys([result.recommendation.arm, *(["linear"] if "linear" in result.arms else [])])
    predicted = {arm: _predicted(folder, arm, case.scored[0]) for arm in arms}
    scores = {arm: _score(case, answers) for arm, answers in predicted.items()}
    scores["recommended"] = scores[result.recommendation.arm]
    if "linear" in predicted and case.source[1].dtype.kind != "f":
        is_changed = predicted[result.recommendation.arm] != predicted["linear"]
        found["changed"] = round(100 * float(np.average(is_changed, weights=case.weights)), 2)
    if isinstance(kind, NewRows):
        found["rows"] = [len(case.deployment[1]), int((case.weights > 0).sum())]
    else:
        found |= _of_every_arm(case, result, folder / "study", scores)
    return found | {"accuracy": {name: round(score, 2) for name, score in scores.items()}}


def refitted(stored: dict[str, Any], pair: Pair, regime: str, data: Path, work: Path) -> dict[str, Any]:
    """A whole pair's case with the arms that need no Trainer measured again, which takes a tenth of the time."""
    arms = _REFITTED + (["own_scale_labelled"] if regime == "five_labels" else [])
    found = measure(pair, regime, data, work, ["--arms", *arms])
    kept = {arm: score for arm, score in stored["accuracy"].items() if arm not in [a.name for a in TABLE_ARMS]}
    return stored | {key: found[key] for key in ("recommended", "changed")} | {"accuracy": kept | found["accuracy"]}


def _study(case: Case, folder: Path, options: list[str]) -> StudyResult:
    folder.mkdir(parents=True, exist_ok=True)
    _table(case.source).to_parquet(folder / "source.parquet", index=False)
    deployment = _table(case.deployment).assign(label=lambda table: table["label"].where(case.labels))
    deployment.dropna(axis="columns", how="all").to_parquet(folder / "deployment.parquet", index=False)
    with patch("pmh_lightning.report.page.Page.write_html"):  # drawing it would take longer than many a study
        _pmh("study", folder / "source.parquet", folder / "deployment.parquet", "--out", folder / "study", *options)
    return StudyResult.load(folder / "study")


def _predicted(folder: Path, arm: str, x: np.ndarray) -> np.ndarray:
    shutil.rmtree(folder / arm, ignore_errors=True)
    _pmh("export", folder / "study", "--out", folder / arm, "--arm", arm)
    return np.asarray(load_model(folder / arm).predict(pd.DataFrame(x).add_prefix("x"))["prediction"])


def _score(case: Case, predicted: np.ndarray) -> float:
    y = case.scored[1]
    if y.dtype.kind == "f":
        return 100 * (1 - float(np.square(predicted - y).mean() / y.var()))
    return 100 * float(np.average(predicted == _labels(y), weights=case.weights))


def _of_every_arm(case: Case, result: StudyResult, folder: Path, scores: dict[str, float]) -> dict[str, Any]:
    """Adds each arm's score, and the peer's, to ``scores``, and returns what the preflight said."""
    card = DataCard.load(folder)
    assert card is not None
    assert result.preflight is not None

    def score_of(arm: str, seed: int) -> float:
        predicted = load_file(folder / "runs" / f"{arm}-{seed}" / "predictions.safetensors")["classes"]
        return _score(case, np.array(card.classes)[predicted[~case.labels]])

    scores |= {arm: fmean(score_of(arm, seed) for seed in seeds) for arm, seeds in result.values("clean").items()}
    if not case.labels.any() and {"erm", "adapted"} <= scores.keys():  # with other arms it is a side experiment
        from benchmarks.shifts import peer

        chosen = _among_networks(result, folder)
        scores["among_networks"] = score_of(chosen.arm, chosen.seed)
        of_peer = peer.predictions(case.source, case.deployment[0])
        scores |= {name: _score(case, _labels(found)) for name, found in of_peer.items()}
    checks = {c.name: round(min(c.value, 1e6), 3) for c in result.preflight.checks if c.value is not None}
    return {"preflight": result.preflight.status, "checks": checks}


def _among_networks(result: StudyResult, folder: Path) -> Recommendation:
    """What the study would recommend without the arms for tables, as it must for images."""
    networks = replace(result, runs=[copy.deepcopy(run) for run in result.runs if not run.model])
    add_agreements(networks, folder)
    assert networks.recommendation is not None
    return networks.recommendation


def _labels(y: np.ndarray) -> np.ndarray:
    return y if y.dtype.kind == "f" else np.char.add("class_", y.astype(str))


def _table(domain: Domain) -> pd.DataFrame:
    return pd.concat([pd.DataFrame(domain[0]).add_prefix("x"), pd.Series(_labels(domain[1]), name="label")], axis=1)


def _pmh(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        cli.main(list(map(str, arguments)))
