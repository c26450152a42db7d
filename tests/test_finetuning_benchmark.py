"""The benchmark of fine-tuned networks."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

pytest.importorskip("skorch")

from benchmarks.finetuning.__main__ import main
from benchmarks.finetuning.data import PAIRS
from benchmarks.finetuning.networks import RECIPES
from benchmarks.finetuning.peers import PEERS
from benchmarks.finetuning.runs import ARMS
from tests.tasks.runs import REAL_DATA

PAIR = next(pair for pair in PAIRS if pair.name == "har-2-11")


@pytest.fixture
def _decoded():
    """Generated signals, in the place of the decoded ones."""
    Path("work").mkdir()
    for subject in ("2", "11"):
        y = torch.arange(600) % 3
        save_file(
            {"x": torch.randn(600, 9, 16) + torch.eye(9)[y][..., None], "y": y}, f"work/har-{subject}.safetensors"
        )


@pytest.mark.usefixtures("_decoded")
@pytest.mark.parametrize("is_skewed", [False, True])
def test_no_scored_sample_is_given_and_both_have_the_same_shares(is_skewed):
    case = PAIR.case(Path("data"), Path("work"), is_skewed=is_skewed)
    given, scored = (set(x[:, 0, 0].tolist()) for x, _ in (case.sample, case.scored))
    assert given.isdisjoint(scored)
    counts, weights = case.sample[1].bincount(), case.scored[1].bincount(case.weights)
    torch.testing.assert_close(counts / counts.sum(), (weights / weights.sum()).float(), atol=0.01, rtol=0)
    assert counts.max() / counts.min() == pytest.approx(19 if is_skewed else 1, rel=0.1)


@pytest.mark.usefixtures("_decoded")
def test_every_method_learns_and_is_not_measured_twice(monkeypatch):
    monkeypatch.setitem(RECIPES, "har", replace(RECIPES["har"], steps=20, learning_rate=0.02))
    command = ["--data", "data", "--work", "work", "--results", "found.json", "--only", "even/har-2-11/*"]
    main(command)
    found = json.loads(Path("found.json").read_text())
    assert set(found) == {f"even/har-2-11/{method}/0" for method in (*ARMS, *PEERS)}
    assert min(run["accuracy"] for run in found.values()) > 50  # chance is a third
    monkeypatch.setattr("benchmarks.finetuning.__main__.trained", lambda *_: pytest.fail("It was measured again."))
    main(command)


def test_the_spoken_digits_are_read_by_speaker():
    if not (REAL_DATA / "fsdd").exists():
        pytest.skip("the spoken digits are absent")
    pair = next(pair for pair in PAIRS if pair.data_set == "spoken")
    x, y = pair.case(REAL_DATA, Path("work"), is_skewed=False).source
    assert (x.shape, y.bincount().tolist()) == ((500, 1, 32, 32), [50] * 10)
