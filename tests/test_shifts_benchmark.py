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
    monkeypatch.setattr("pmh_lightning.report.page._embedded", lambda *figure: "")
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
    is_right = pd.read_csv(folder / "model" / "predictions.csv")["prediction"] == truth
    assert given.sum() == labels
    assert found["accuracy"]["recommended"] == pytest.approx(100 * is_right[~given].mean(), abs=0.01)
    assert found["accuracy"]["recommended"] == found["accuracy"][found["recommended"]] > found["accuracy"]["linear"]
    assert ("skada_coral" in found["accuracy"]) == (not labels)


def test_a_mean_is_over_data_sets_and_the_held_out_pairs_stand_apart():
    accuracies = {"gas-1-2": 10, "gas-1-3": 20, "gas-1-4": 60, "wine-white-red": 50, "wine-red-white": 90}
    (table,) = tables.all_of({f"five_labels/{name}": {"accuracy": {"erm": a}} for name, a in accuracies.items()})
    assert dict(zip(table.header, *table.rows, strict=True)) == {
        "": "erm",
        **{"gas": "30.0", "wine": "70.0", "mean": "50.0", "development": "42.5", "held out": "55.0"},
    }


def test_the_pages_have_the_tables_of_the_results_of_every_case():
    results = json.loads(RESULTS.read_bytes())
    assert results.keys() == {f"{regime}/{pair.name}" for regime in ("no_labels", "five_labels") for pair in PAIRS}
    found = list(tables.all_of(results))
    assert len(found) == 7
    for table in found:
        page = "README.md" if table.name == "headline" else "docs/when_pmh_helps.md"
        assert table.markdown() in (ROOT / page).read_text(encoding="utf-8"), table.name
