"""From paired differences to plain words."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from pmh_lightning.study.judging.statistics import Interval, paired_difference

FEWEST_SEEDS = 3
_AUGMENTATIONS = ("augment", "augment_full")
_BASELINES = ("erm", *_AUGMENTATIONS)
_DIRECTION_CONTROLS = ("isotropic", "wrong")
_DESCRIPTIONS = {
    "erm": "plain training",
    "augment": "augmentation",
    "augment_full": "augmentation of every sample",
    "isotropic": "isotropic noise",
    "wrong": "a wrong subspace",
}

BySeed = Mapping[int, float]


@dataclass(frozen=True)
class Verdict:
    """The conclusion on what PMH, which is the ``matched`` arm, did to one measure.

    Attributes:
        label: The conclusion in a few words. It is "helps", "no better than augmentation", "no better than plain
            training", "direction does not matter", "hurts", "too few seeds to tell", "too few test rows to tell", "not
            compared" if the study lacks the arms for any of those, or "accuracy is unknown" if the deployment has no
            labels.
        reason: The grounds for the conclusion, in a sentence or two.
        margin: The smallest gain that counts, in the measure's units.
        differences: The value of ``matched`` minus that of each other arm, paired by seed.
    """

    label: str
    reason: str
    margin: float
    differences: dict[str, Interval]


def judge(
    values: Mapping[str, BySeed],
    margin: float,
    higher_is_better: bool,
    lost_seeds: int = 0,
    row_errors: Mapping[str, float] | None = None,
    folds: int | None = None,
) -> Verdict:
    """``values`` is by arm and seed. ``lost_seeds`` are those on which ``matched`` diverged and a baseline did not.

    ``row_errors`` holds, as ``"matched-ARM"``, each difference's standard error over the test samples.
    """
    errors = {arm: (row_errors or {}).get(f"matched-{arm}") for arm in values}
    paired = {arm: paired_difference(values.get("matched", {}), values[arm], errors[arm], folds) for arm in values}
    differences = {arm: difference for arm, difference in paired.items() if difference and arm != "matched"}
    gains = {arm: d if higher_is_better else -d for arm, d in differences.items() if arm in _DESCRIPTIONS}
    if lost_seeds:
        label, reason = "hurts", f"PMH diverged on {lost_seeds} of the seeds on which training without it did not."
    else:
        label, reason = _decide(gains, margin)
    if label == "too few seeds to tell" and row_errors and judge(values, margin, higher_is_better).label != label:
        label, reason = "too few test rows to tell", reason.replace("These seeds", "These test samples")
    return Verdict(label, reason, margin, differences)


def unknown(simulated: Verdict) -> Verdict:
    """The nuisance is no test of itself: an arm that trains against it is bound to do well under it."""
    reason = (
        "The deployment's samples have no labels. The simulated score is that of the source's test samples under the "
        "estimated nuisance, which favours the arms that trained against it. To learn the accuracy, label some "
        "samples."
    )
    return replace(simulated, label="accuracy is unknown", reason=reason)


def _decide(gains: dict[str, Interval], margin: float) -> tuple[str, str]:
    baselines = [arm for arm in _BASELINES if arm in gains]
    if not baselines:
        return "not compared", "A verdict needs finished runs of the arm `matched`, and of `erm` or `augment`."
    seeds = min(gains[arm].count for arm in baselines)
    if seeds < FEWEST_SEEDS:
        return "too few seeds to tell", f"A verdict needs {FEWEST_SEEDS} seeds or more, and this study has {seeds}."
    if "erm" in gains and gains["erm"].high < 0:
        return "hurts", "PMH is worse than plain training."

    # An interval that merely includes zero shows nothing. "No better" means that it rules out the margin.
    level = [arm for arm, gain in gains.items() if gain.count >= FEWEST_SEEDS and gain.high < margin]
    beaten = [arm for arm, gain in gains.items() if gain.count >= FEWEST_SEEDS and gain.low > 0 and arm not in level]
    sentences = [f"PMH beats {_listed(beaten)}."] if beaten else []
    for arm in level:
        sentences.append(
            f"It is worse than {_DESCRIPTIONS[arm]}."
            if gains[arm].high < 0
            else f"Any gain over {_DESCRIPTIONS[arm]} is below the margin of {margin:.3g}."
        )
    unsettled = [arm for arm in gains if arm not in level and arm not in beaten]
    if unsettled:
        sentences.append(f"These seeds do not settle how it compares with {_listed(unsettled)}.")
    missing = [arm for arm in _BASELINES if arm not in gains and (arm != "augment_full" or "augment" in gains)]
    missing = [arm for arm in missing if arm != "augment" or "augment_full" not in gains]
    if missing:
        sentences.append(f"It was not compared with {_listed(missing)}.")

    if any(arm in level for arm in _AUGMENTATIONS):
        label = "no better than augmentation"
    elif "erm" in level:
        label = "no better than plain training"
    elif any(arm in unsettled for arm in baselines):
        label = "too few seeds to tell"
    elif any(arm in level for arm in _DIRECTION_CONTROLS):
        label = "direction does not matter"
    else:
        label = "helps"
    return label, " ".join(sentences)


def _listed(arms: list[str]) -> str:
    *others, last = (_DESCRIPTIONS[arm] for arm in arms)
    return f"{', '.join(others)} and {last}" if others else last
