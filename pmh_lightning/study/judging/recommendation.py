"""Which of a study's models to use. No test score is read here."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from pmh_lightning.report.tables import number
from pmh_lightning.study.tuning import Rule, Trial

if TYPE_CHECKING:
    from pmh_lightning.study.result import StudyResult

#: In standard errors: one-sided, at 95%.
_CLEAR_LEAD = 1.645
#: In margins: how far a network may trail on the source's validation samples, beyond chance, if nothing else scores it.
_MOST_BEHIND = 5
_LABEL_SAMPLES = (
    "Label 30 or more of the deployment's samples, drawn at random, and run a new study. It then measures the models, "
    "and learns from some of those labels."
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
    return _without_labels(result) if result.is_simulated else _by_validation(result)


def best_by_validation(result: "StudyResult", clean_limit: float | None) -> str | None:
    clean, shifted = _means(result, "val/clean"), _means(result, "val/shifted")
    trials = [Trial(arm, {}, clean[arm], shifted[arm]) for arm in shifted if arm in clean]
    best = Rule(result.higher_is_better, clean.get("erm", result._rule.reference), clean_limit).best(trials)
    return best.arm if best else None


def best_seed(result: "StudyResult", arm: str) -> int:
    """Of the arm's finished runs: by validation, or else the one that agrees most with other arms, or the first."""
    runs = [run for run in result.runs if run.arm == arm and not run.diverged]
    if result.is_simulated:
        return max(runs, key=lambda run: run.metrics.get("agreement/arms") or 0).seed
    trials = [Trial(arm, {"seed": r.seed}, r.metrics.get("val/clean"), r.metrics.get("val/shifted")) for r in runs]
    best = Rule(result.higher_is_better, None, None).best(trials)
    return int(best.values["seed"]) if best else runs[0].seed


def _by_validation(result: "StudyResult") -> Recommendation | None:
    arm = best_by_validation(result, result.clean_limit)
    if arm is None:
        return None
    scores, gain = _means(result, "val/shifted"), result._rule.gain
    reason = f"It has the best score on the validation samples under the shift, {number(scores[arm])}"
    if arm != best_by_validation(result, None):
        reason += f", of the arms that lose at most {result.clean_limit:g} of the clean score"
    reason += "." if arm == "erm" or "erm" not in scores else f"; plain training has {number(scores['erm'])}."
    trusted = result._trusted if result.clean_limit is None and arm != "constant" else None
    if trusted in scores and trusted != arm and not _leads_clearly(result, "val/shifted", arm, trusted):
        reason = (
            f"It scores {number(scores[trusted])} on the deployment's validation samples, and {result._called(arm)} "
            f"has {number(scores[arm])}, but on so few samples that lead may be chance. "
            f"{result._record(trusted).trusted_because}"
        )
        arm = trusted
    next_step = "Export it with `pmh export`, and check it again when the deployment changes."
    if "constant" in scores and gain(scores[arm]) <= gain(scores["constant"]):
        reason += f" It does no better there than a constant guess, which has {number(scores['constant'])}."
        next_step = "Do not rely on any of these models. Label more of the deployment's samples, and run a new study."
    return Recommendation(arm, best_seed(result, arm), "validation", reason, next_step)


def _without_labels(result: "StudyResult") -> Recommendation | None:
    clean, gain = _means(result, "val/clean"), result._rule.gain
    if not clean:
        return None
    arm, why = _by_agreement(result, clean) if result._trusted is None else _by_trust(result, result._trusted, clean)
    if "constant" in clean and max(map(gain, clean.values())) <= gain(clean["constant"]):
        why += " Even on the source, no model does better than a constant guess."
    reason = f"No labels from the deployment can score the models. {why}"
    return Recommendation(arm, best_seed(result, arm), "label-free", reason, _LABEL_SAMPLES)


def _by_trust(result: "StudyResult", trusted: str, clean: dict[str, float]) -> tuple[str, str]:
    """An arm that adapts may do badly on the source, so the source has a say only if the deployment is like it."""
    if any(run.arm == trusted and run.is_like_source for run in result.runs):
        rivals = [arm for arm in clean if arm in result._seedless and result._record(arm).assumes_no_shift]
        best = max(rivals, key=lambda arm: result._rule.gain(clean[arm]), default=trusted)
        if _leads_clearly(result, "val/clean", best, trusted, 2 * _CLEAR_LEAD):
            return best, "The deployment is like the source, on whose validation samples this one clearly does best."
    return trusted, str(result._record(trusted).trusted_because)


def _by_agreement(result: "StudyResult", clean: dict[str, float]) -> tuple[str, str]:
    gain, errors = result._rule.gain, result.row_errors.get("val/clean", {})
    best = max(clean, key=lambda arm: gain(clean[arm]))
    agreements = {
        arm: agreement
        for arm, agreement in _means(result, "agreement/arms").items()
        if not result._record(arm).is_control
        and (
            result._record(arm).adapts
            or gain(clean[best]) - gain(clean[arm]) <= _MOST_BEHIND * result.margin + 2 * errors.get(arm, 0.0)
        )
    }
    if not agreements:
        return best, "It has the best score on the source's validation samples."
    why = "Of the models that adapt or that do well on the source, its predictions agree most with the other arms'."
    return max(agreements, key=agreements.__getitem__), why


def _leads_clearly(result: "StudyResult", metric: str, arm: str, over: str, errors: float = _CLEAR_LEAD) -> bool:
    """By so many standard errors. Where the error is not known, any lead counts."""
    scores, gain = _means(result, metric), result._rule.gain
    error = result.row_errors.get(metric, {}).get(f"{over}-{arm}", 0.0)
    return gain(scores[arm]) - gain(scores[over]) > errors * error


def _means(result: "StudyResult", metric: str) -> dict[str, float]:
    return {arm: found.mean for arm, found in result.means(metric).items() if found}
