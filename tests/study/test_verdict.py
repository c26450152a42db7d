import numpy as np
import pytest
from scipy import stats

from pmh_lightning.study.judging.statistics import paired_difference
from pmh_lightning.study.judging.verdict import judge

SEED_EFFECT = np.array([0.0, 0.1, -0.1, 0.05, -0.05])  # far larger than the effects below, which pairing must find
WIGGLE = np.array([1, -1, 0.5, -0.5, 0])


def arms(noise=0.001, seeds=5, **means):
    """Only ``matched`` has noise of its own."""
    return {
        arm: dict(enumerate((mean + SEED_EFFECT + noise * WIGGLE * (arm == "matched"))[:seeds]))
        for arm, mean in means.items()
    }


def test_the_interval_is_scipys_paired_t_interval_over_the_seeds_that_both_arms_have():
    a, b = np.random.default_rng(0).normal(size=(2, 6))
    found = paired_difference(dict(enumerate(a)) | {9: 100.0}, dict(reversed(list(enumerate(b)))))
    assert (found.low, found.high) == pytest.approx(tuple(stats.ttest_rel(a, b).confidence_interval()))


@pytest.mark.parametrize(
    ("values", "label", "words"),
    [
        (
            arms(erm=0.5, augment=0.7, matched=0.73, wrong=0.5),
            "helps",
            "beats plain training, augmentation and a wrong",
        ),
        (arms(erm=0.5, matched=0.73), "helps", "not compared with augmentation"),
        (arms(erm=0.5, augment=0.7, matched=0.7), "no better than augmentation", "below the margin of 0.01"),
        (arms(erm=0.5, augment=0.7, matched=0.705), "no better than augmentation", "below the margin"),
        (arms(erm=0.5, augment=0.7, matched=0.6), "no better than augmentation", "worse than augmentation"),
        (arms(erm=0.7, augment=0.5, matched=0.7), "no better than plain training", "beats augmentation"),
        (
            arms(erm=0.5, augment=0.6, matched=0.7, isotropic=0.7),
            "direction does not matter",
            "isotropic noise is below",
        ),
        (arms(erm=0.5, augment=0.4, matched=0.45), "hurts", "worse than plain training"),
        (arms(0.05, erm=0.5, augment=0.7, matched=0.7), "too few seeds to tell", "do not settle"),
        (arms(0, 2, erm=0.5, augment=0.6, matched=0.9), "too few seeds to tell", "this study has 2"),
        (arms(erm=0.5, augment=0.7), "not compared", "matched"),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_each_outcome_gets_its_words_whichever_way_is_better(values, label, words, sign):
    signed = {arm: {seed: sign * value for seed, value in by_seed.items()} for arm, by_seed in values.items()}
    verdict = judge(signed, margin=0.01, higher_is_better=sign > 0)
    assert verdict.label == label
    assert words in verdict.reason


def test_seeds_on_which_pmh_diverged_are_not_explained_away():
    assert judge(arms(erm=0.5, augment=0.6, matched=0.9), 0.01, True, lost_seeds=1).label == "hurts"
