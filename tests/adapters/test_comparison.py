import json
import re
from pathlib import Path

import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression

from pmh_lightning.adapters import Comparison, Features, Settings, compare
from pmh_lightning.adapters.measures import accuracies
from pmh_lightning.adapters.probe import linear_probe
from pmh_lightning.adapters.result import add_share_won_back
from pmh_lightning.errors import PMHError
from tests.adapters.support import classes_with_a_nuisance
from tests.support import weights

TRAIN, VAL, TEST = (classes_with_a_nuisance(90, seed) for seed in range(3))
OPTIONS = {"seeds": 2, "settings": Settings(hidden=8, epochs=3, learning_rate=0.03, width=4), "progress": False}
METHODS = ["linear", "hsic"]


@pytest.fixture(scope="module")
def result():
    return compare(TRAIN, VAL, TEST, methods=METHODS, **OPTIONS)


def test_a_comparison_finds_the_adapter_that_undoes_a_known_nuisance(result):
    assert result.means("augmented")["none"].mean < 0.7
    assert result.means("augmented")["linear"].mean > 0.95
    assert result.meets_target["linear"]
    assert result.values("head_augmented")["none"] == result.values("augmented")["none"]
    assert result.means("head_clean")["hsic"] is None  # it has another width
    assert len(set(result.values("distortion")["linear"].values())) == 2


def test_each_method_has_three_tries_and_the_best_on_validation_is_kept(result):
    for method in METHODS:
        trials = [trial for trial in result.trials if trial["method"] == method]
        assert len({str(trial["settings"]) for trial in trials}) == 3
        assert [t for t in trials if t["chosen"]] == [max(trials, key=lambda t: t["clean"] + t["augmented"])]


def test_the_test_data_has_no_say_in_the_adapters(result):
    scrambled = Features(TEST.clean.flip(0), -TEST.augmented, TEST.labels)
    other = compare(TRAIN, VAL, scrambled, methods=METHODS, **OPTIONS | {"seeds": 1, "head": lambda z: -z})
    assert other.trials == result.trials
    assert all(torch.equal(weights(other.adapters[name]), weights(result.adapters[name])) for name in METHODS)
    assert other.values("head_clean")["none"][0] == (scrambled.clean.argmin(1) == TEST.labels).double().mean()


def test_the_probe_is_scikit_learns_and_skips_rows_without_a_class():
    labels = (2 * TRAIN.labels).where(torch.arange(90) < 60, -1)
    x = (TRAIN.clean - TRAIN.clean[:60].mean(0)).double()
    scale = x[:60].square().mean().sqrt()
    model = LogisticRegression(C=0.1).fit(x[:60] / scale, labels[:60])
    expected = model.score((TEST.augmented.flatten(0, 1) - TRAIN.clean[:60].mean(0)) / scale, 2 * TEST.labels.repeat(2))
    probe = linear_probe(Features(TRAIN.clean, TRAIN.augmented, labels), 0.1)
    assert accuracies(probe, Features(TEST.clean, TEST.augmented, 2 * TEST.labels))[1] == pytest.approx(expected)


def of(**scores):
    runs = [
        {"method": method, "seed": seed, "metrics": {"clean": clean, "augmented": augmented}}
        for method, by_seed in scores.items()
        for seed, (clean, augmented) in enumerate(by_seed)
    ]
    add_share_won_back(runs)
    return Comparison(runs, [], {})


def test_the_target_needs_both_the_gain_and_the_clean_accuracy():
    found = of(none=[(0.9, 0.6)], just=[(0.89, 0.8)], weak=[(0.9, 0.79)], costly=[(0.88, 0.88)])
    assert found.meets_target == {"just": True, "weak": False, "costly": False}
    assert "is met by just." in str(found)
    assert "missed by every adapter" in str(of(none=[(0.9, 0.6)], weak=[(0.9, 0.6)]))
    assert "nothing to win back" in str(of(none=[(0.9, 0.9)], any=[(0.9, 0.95)]))


def test_the_table_shows_students_interval():
    shares = [0.5, 0.25, 0.6]
    found = of(none=[(0.9, 0.5)] * 3, linear=[(0.9, 0.5 + 0.4 * share) for share in shares])
    high = stats.ttest_1samp(shares, 0).confidence_interval().high
    assert re.search(rf"linear .* 45.0 ± {100 * high - 45:.1f} ", str(found))


def test_the_file_is_versioned_and_loads_again(result):
    result.save("result.json")
    assert Comparison.load("result.json") == result
    content = json.loads(Path("result.json").read_text())
    Path("result.json").write_text(json.dumps(content | {"format": content["format"] + 1}))
    with pytest.raises(PMHError, match="newer"):
        Comparison.load("result.json")


def test_bad_input_is_named():
    with pytest.raises(PMHError, match=r"`val`: .* needs labels"):
        compare(TRAIN, Features(VAL.clean, VAL.augmented), TEST)
    with pytest.raises(PMHError, match=r"widths \[4, 8\]"):
        compare(TRAIN, VAL, Features(TEST.clean[:, :4], TEST.augmented[..., :4], TEST.labels))
    with pytest.raises(PMHError, match="`seeds`: got 0"):
        compare(TRAIN, VAL, TEST, seeds=0)
