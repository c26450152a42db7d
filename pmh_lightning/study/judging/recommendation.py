"""Which of a study's models to use. No test score is read here."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from pmh_lightning.report.tables import number
from pmh_lightning.study.tuning import Rule, Trial

if TYPE_CHECKING:
    from pmh_lightning.study.result import StudyResult

#: The arm with the best record on the benchmark. It is taken unless the study's own samples speak against it.
TRUSTED = "adapted"
#: It takes that place for a quantity, if there are pairs.
TRUSTED_WITH_PAIRS = "matched_linear"
#: They are there to be compared with, so they have no vote, and no agreement recommends them.
CONTROLS = ("isotropic", "wrong", "signal", "constant", "adapted_no_pmh")

#: In standard errors: one-sided, at 95%.
_CLEAR_LEAD = 1.645
#: In margins: how far an arm may trail on the source's validation samples, beyond chance, if nothing else can score it.
_MOST_BEHIND = 5
_WHY_TRUSTED = {
    TRUSTED: "This ensemble has the best record on our benchmark of real shifts.",
    TRUSTED_WITH_PAIRS: "This one was fitted to give the same answer on both sides of your pairs.",
}
_LABEL_ROWS = (
    "Label some of the deployment's samples, five or more of each class, and run a new study: it can then measure the "
    "models."
)


@dataclass(frozen=True)
class Recommendation:
    """The one model of a study to use, which is the one that ``pmh export`` takes.

    Attributes:
        arm: The name of the arm that the model comes from.
        seed: The seed of its run.
        basis: The grounds for the choice. It is ``"validation"`` if validation samples under the shift chose it, and
            ``"label-free"`` if there are none.
        reason: The reason for the choice, in a few sentences.
        next_step: The advice on what to do next.

    Example:
        >>> Recommendation("erm", 0, "validation", "It scores best.", "Export it.").arm
        'erm'
    """

    arm: str
    seed: int
    basis: Literal["validation", "label-free"]
    reason: str
    next_step: str


def recommend(result: "StudyResult") -> Recommendation | None:
    # The first edition chose by the simulated score, and its studies still export what they did.
    return _without_labels(result) if result.is_simulated and result.edition > 1 else _by_validation(result)


def best_by_validation(result: "StudyResult", clean_limit: float | None) -> str | None:
    clean, shifted = _means(result, "val/clean"), _means(result, "val/shifted")
    trials = [Trial(arm, {}, clean[arm], shifted[arm]) for arm in shifted if arm in clean]
    best = Rule(result.higher_is_better, clean.get("erm", result._rule.reference), clean_limit).best(trials)
    return best.arm if best else None


def best_seed(result: "StudyResult", arm: str) -> int:
    """Of the arm's finished runs: by validation, or else the one that agrees most with other arms, or the first."""
    runs = [run for run in result.runs if run.arm == arm and not run.diverged]
    if result.is_simulated and result.edition > 1:
        return max(runs, key=lambda run: run.metrics.get("agreement/arms") or 0).seed
    trials = [Trial(arm, {"seed": r.seed}, r.metrics.get("val/clean"), r.metrics.get("val/shifted")) for r in runs]
    best = Rule(result.higher_is_better, None, None).best(trials)
    return int(best.values["seed"]) if best else runs[0].seed


def _by_validation(result: "StudyResult") -> Recommendation | None:
    if (arm := best_by_validation(result, result.clean_limit)) is None:
        return None
    scores, gain = _means(result, "val/shifted"), result._rule.gain
    where = "under the simulated shift" if result.is_simulated else "under the shift"
    reason = f"It has the best score on the validation samples {where}, {number(scores[arm])}"
    if arm != best_by_validation(result, None):
        reason += f", of the arms that lose at most {result.clean_limit:g} of the clean score"
    reason += "." if arm == "erm" or "erm" not in scores else f"; plain training has {number(scores['erm'])}."
    trusted = _trusted(result) if result.clean_limit is None and arm != "constant" else None
    error = result.row_errors.get("val/shifted", {}).get(f"{trusted}-{arm}")
    if trusted and error is not None and gain(scores[arm]) - gain(scores[trusted]) <= _CLEAR_LEAD * error:
        reason = (
            f"It scores {number(scores[trusted])} on the deployment's validation samples. {arm} has "
            f"{number(scores[arm])}, but on so few samples that lead may be chance, and {trusted} has the better "
            "record on other data."
        )
        arm = trusted
    next_step = "Export it with `pmh export`, and check it again when the deployment changes."
    if "constant" in scores and gain(scores[arm]) <= gain(scores["constant"]):
        reason += f" It does no better there than a constant guess, which has {number(scores['constant'])}."
        next_step = "Do not rely on any of these models. Label more of the deployment's samples, and run a new study."
    return Recommendation(arm, best_seed(result, arm), "validation", reason, next_step)


def _without_labels(result: "StudyResult") -> Recommendation | None:
    clean, gain = _means(result, "val/clean"), result._rule.gain
    errors, best = result.row_errors.get("val/clean", {}), max(map(gain, clean.values()), default=0.0)
    behind = {a for a in clean if best - gain(clean[a]) > _MOST_BEHIND * result.margin + 2 * errors.get(a, 0.0)}
    agreements = {a: v for a, v in _means(result, "agreement/arms").items() if a not in {*CONTROLS, *behind}}
    if (trusted := _trusted(result)) and trusted not in behind:
        arm, why = trusted, _WHY_TRUSTED[trusted]
    elif agreements:
        arm = max(agreements, key=agreements.__getitem__)
        why = "Of the models that do well on the source, its predictions there agree most with the other arms'."
        if trusted:
            why += f" The usual choice, {trusted}, is well behind on the source's validation samples."
    elif clean:
        arm = max(clean, key=lambda name: gain(clean[name]))
        why = "It has the best score on the source's validation samples."
    else:
        return None
    if "constant" in clean and arm in clean and gain(clean[arm]) <= gain(clean["constant"]):
        why += " Even on the source, it does no better than a constant guess."
    reason = f"No labels from the deployment can score the models. {why}"
    return Recommendation(arm, best_seed(result, arm), "label-free", reason, _LABEL_ROWS)


def _trusted(result: "StudyResult") -> str | None:
    """A user's baseline may have taken the name, so the run must have a stored model."""
    has_pairs = str(result.settings.get("nuisance")).startswith("Estimated('pairs'")
    return next((arm for arm in [TRUSTED, *[TRUSTED_WITH_PAIRS] * has_pairs] if arm in result._seedless), None)


def _means(result: "StudyResult", metric: str) -> dict[str, float]:
    return {arm: found.mean for arm, found in result.means(metric).items() if found}
