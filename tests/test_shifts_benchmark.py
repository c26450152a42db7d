"""The benchmark of real shifts, on generated files, and the pages that quote its results."""

import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from benchmarks.shifts import tables
from benchmarks.shifts.__main__ import RESULTS, main
from benchmarks.shifts.data import PAIRS
from benchmarks.shifts.regimes import REGIMES, NewRows
from pmh_lightning import load_model
from pmh_lightning.domains.tables.arms import TABLE_ARMS

ROOT = Path(__file__).parents[1]


def write_gas(batch, offset):
    random, y = np.random.default_rng(batch), np.arange(90) % 3
    Path("data/gas").mkdir(parents=True, exist_ok=True)
    with gzip.open(f"data/gas/batch{batch}.dat.gz", "wt") as file:
        for label, row in zip(y, 2 * np.eye(4)[y] + random.normal(size=(90, 4)) + offset, strict=True):
            print(f"{label + 1};50.0", *(f"{column + 1}:{value}" for column, value in enumerate(row)), file=file)


@pytest.mark.parametrize(("regime", "labels"), [("no_labels", 0), ("five_labels", 15)])
def test_a_case_is_scored_on_labels_that_the_study_never_saw_and_is_not_measured_twice(regime, labels, monkeypatch):
    pytest.importorskip("skada")
    write_gas(1, 0), write_gas(2, np.array([4, 0, 0, 0]))
    short = "--study=--seeds 1 --arms erm linear adapted --trainer.max_steps 5 --trainer.val_check_interval 5"
    command = ["--data", "data", "--work", "work", "--results", "found.json", "--only", f"{regime}/gas-1-2", short]
    main(command)
    (found,) = json.loads(Path("found.json").read_text()).values()
    monkeypatch.setattr("benchmarks.shifts.runs.measure", lambda *case: pytest.fail("It was measured again."))
    main(command)

    folder = Path("work", regime, "gas-1-2")
    given = pd.read_parquet(folder / "deployment.parquet").reindex(columns=["label"])["label"].notna()
    truth = [f"class_{label}" for label in PAIRS[0].read(Path("data"), Path("work/domains"))[1][1]]
    is_right = load_model(folder / found["recommended"]).predict(folder / "deployment.parquet")["prediction"] == truth
    assert given.sum() == labels
    assert found["accuracy"]["recommended"] == pytest.approx(100 * is_right[~given].mean(), abs=0.01)
    assert found["accuracy"]["recommended"] == found["accuracy"][found["recommended"]] > found["accuracy"]["linear"]
    assert ("skada_coral" in found["accuracy"]) == (not labels)


@pytest.mark.parametrize("regime", [name for name, kind in REGIMES.items() if isinstance(kind, NewRows)])
def test_a_regime_scores_new_rows_under_the_shares_of_its_sample(regime):
    random, y = np.random.default_rng(0), np.arange(2400) % 6
    case = REGIMES[regime].case("name", *((random.normal(size=(2400, 3)), y) for _ in "ab"))
    source, given, scored = (set(map(tuple, side[0])) for side in (case.source, case.deployment, case.scored))
    assert len(source | given | scored) == len(source) + len(given) + len(scored)
    assert len(source) == (2400 if regime.startswith("shift") else 1200)
    if "regression" not in regime and "ten_rows" not in regime:
        shares = np.bincount(case.deployment[1], minlength=6) / len(given)
        np.testing.assert_allclose(np.bincount(case.scored[1], case.weights) / case.weights.sum(), shares, atol=0.01)
        assert (shares == 0).sum() == (4 if "missing" in regime else 0)
        assert shares.max() / shares[shares > 0].min() == pytest.approx(19 if "skewed" in regime else 1, rel=0.1)


def test_the_reports_expected_gain_is_the_benchmarks():
    cases = [case for name, case in json.loads(RESULTS.read_bytes()).items() if name.startswith(("shift", "no_labels"))]
    cases = [case for case in cases if case.get("changed", 0) > 0 and case["recommended"] == "adapted"]
    worth = [(case["accuracy"]["adapted"] - case["accuracy"]["linear"]) / case["changed"] for case in cases]
    stated = next(arm.gain_a_change for arm in TABLE_ARMS if arm.name == "adapted")
    np.testing.assert_allclose(stated, np.quantile(worth, [0.1, 0.5, 0.9]), atol=0.02)


def test_a_mean_is_over_data_sets_and_the_held_out_pairs_stand_apart():
    accuracies = {"gas-1-2": 10, "gas-1-3": 20, "gas-1-4": 60, "wine-white-red": 50, "wine-red-white": 90}
    (table,) = tables.all_of({f"five_labels/{name}": {"accuracy": {"erm": a}} for name, a in accuracies.items()})
    assert dict(zip(table.header, *table.rows, strict=True)) == {
        "": "erm",
        **{"gas": "30.0", "wine": "70.0", "mean": "50.0", "development": "42.5", "held out": "55.0"},
    }


def test_the_pages_have_the_tables_of_the_results_of_every_case():
    results = json.loads(RESULTS.read_bytes())
    assert results.keys() == {f"{regime}/{pair.name}" for regime in REGIMES for pair in PAIRS}
    found = list(tables.all_of(results))
    assert len(found) == 8
    for table in found:
        page = "README.md" if table.name == "headline" else "docs/when_pmh_helps.md"
        assert table.markdown() in (ROOT / page).read_text(encoding="utf-8"), table.name
