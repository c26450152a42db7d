"""Whether a study bears a claim out."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Literal

from pmh_lightning.audit.claims import Claim, Published, PublishedTask
from pmh_lightning.report.tables import number
from pmh_lightning.study import StudyResult
from pmh_lightning.study.judging.statistics import interval, paired_difference
from pmh_lightning.study.judging.verdict import FEWEST_SEEDS

Mark = Literal[
    "reproduced", "not reproduced", "holds (reduced)", "fails (reduced)", "not settled", "not comparable", "not run"
]
_OUR_RECIPE = "this is our default recipe, and not the authors'"


@dataclass(frozen=True)
class Finding:
    task: str
    measure: str
    published: str
    mark: Mark
    ours: str = ""
    note: str = ""
    study: str | None = None


def audit(published: Published, studies: Mapping[str, StudyResult]) -> list[Finding]:
    """Each claim once for every study that tests it in full or, if none does, for the nearest that there are."""
    findings = []
    for name, task in published.tasks.items():
        own = {folder: result for folder, result in studies.items() if (result.recipe or {}).get("task") == name}
        theirs = {folder for folder, result in own.items() if _is_theirs(task, result)}
        for claim in task.claims:
            tested = [_judged(name, task, claim, folder, result) for folder, result in own.items()]
            tested.sort(key=lambda finding: (not finding.ours, finding.study not in theirs))
            unrun = Finding(name, claim.measure, claim.as_published, "not run", note="no study of this task")
            in_full, reduced = ([f for f in tested if end in f.mark] for end in ("reproduced", "(reduced)"))
            findings += in_full or reduced or tested[:1] or [unrun]
    return findings


def _is_theirs(task: PublishedTask, result: StudyResult) -> bool:
    return not task.has_recipe or (result.recipe or {}).get("name") == "authors"


def _judged(name: str, task: PublishedTask, claim: Claim, folder: str, result: StudyResult) -> Finding:
    def finding(mark: Mark, ours: str, note: str) -> Finding:
        return Finding(name, claim.measure, claim.as_published, mark, ours, note, folder)

    values = result.values(claim.metric)
    missing = [arm for arm in claim.arms if not values.get(arm)]
    if missing:
        return finding("not run", "", f"the study has no {claim.measure} for {', '.join(missing)}")
    holds, ours, why = _ordering(claim, values, result.folds) if claim.arm is None else _figure(claim, values)
    if claim.differs:
        return finding("not comparable", ours, claim.differs)
    if not _is_theirs(task, result):
        return finding("not settled", ours, f"{_OUR_RECIPE}; as it stands, {why}")
    seeds = len(set.intersection(*(set(values[arm]) for arm in claim.arms)))
    diverged = {run.arm for run in result.runs if run.diverged and run.arm in claim.arms}
    reduction = _reduction(task, claim, result, seeds)
    if reduction:
        is_settled = claim.arm is None and holds is not None and seeds >= FEWEST_SEEDS and not diverged
        mark: Mark = "not settled" if not is_settled else "holds (reduced)" if holds else "fails (reduced)"
        return finding(mark, ours, f"{reduction}; as it stands, {why}")
    if diverged:
        return finding("not reproduced", ours, f"{', '.join(sorted(diverged))} diverged on some seeds")
    return finding("reproduced" if holds else "not reproduced", ours, why)


def _figure(claim: Claim, values: Mapping[str, Mapping[int, float]]) -> tuple[bool, str, str]:
    mean = interval(list(values[claim.arms[0]].values()))
    assert mean is not None
    low, high = min(claim.published.values()), max(claim.published.values())
    miss = max(low - mean.mean, mean.mean - high, 0)
    if miss <= claim.tolerance:
        return True, mean.as_spread(), f"it is within {claim.tolerance:g}"
    return False, mean.as_spread(), f"it is {number(miss)} {'lower' if mean.mean < low else 'higher'}"


def _ordering(
    claim: Claim, values: Mapping[str, Mapping[int, float]], folds: int | None
) -> tuple[bool | None, str, str]:
    """Each step down must hold seed by seed, with an interval that excludes zero. None means that it is not settled."""
    means = {arm: fmean(values[arm].values()) for arm in claim.arms}
    ours = " > ".join(f"{arm} {number(means[arm])}" for arm in sorted(means, key=means.__getitem__, reverse=True))
    steps = {(a, b): paired_difference(values[a], values[b], folds=folds) for a, b in pairwise(claim.arms)}
    reversed_steps = [f"{b} is above {a}" for (a, b), step in steps.items() if step and step.high < 0]
    unsettled = [f"{a} from {b}" for (a, b), step in steps.items() if step is None or step.low <= 0]
    if reversed_steps:
        return False, ours, " and ".join(reversed_steps)
    if unsettled:
        return None, ours, f"the seeds do not tell {' or '.join(unsettled)}"
    return True, ours, "each step holds over seeds"


def _reduction(task: PublishedTask, claim: Claim, result: StudyResult, seeds: int) -> str | None:
    """Why the study is not the full recipe, if it is not."""
    recipe, reasons = result.recipe or {}, []
    changed = [key for key in recipe["changed"] if _bears_on(key, claim)]
    if changed:
        reasons.append(f"changed {changed[0]}" + (f" and {len(changed) - 1} more" if changed[1:] else ""))
    if (result.train_rows or 0) < task.train_rows:
        reasons.append(f"{result.train_rows or 0:,} of {task.train_rows:,} training samples")
    folds = min(seeds, result.folds or 1)
    if task.folds and folds < task.folds:
        reasons.append(f"{folds} of {task.folds} folds")
    if seeds < FEWEST_SEEDS:
        reasons.append(f"{seeds} of {FEWEST_SEEDS} seeds")
    return f"a reduced run ({'; '.join(reasons)})" if reasons else None


def _bears_on(key: str, claim: Claim) -> bool:
    """A baseline of the user's own does not change the other arms."""
    return not key.startswith("study.baselines.") or key.removeprefix("study.baselines.") in claim.arms
