"""Optuna's search for each arm's settings."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import optuna
from scipy.stats import qmc

from pmh_lightning.study.result import Job, Run, StudyResult
from pmh_lightning.study.tuning import Rule, Trial, Tuning, Values

#: Far from the study's own, so that a setting is not judged on the initial weights that it was chosen with.
_FIRST_SEED = 1000
_FEWEST_SPREAD_TRIALS = 4

Ranges = Mapping[str, tuple[float, float]]
Train = Callable[[list[Job]], Iterable[tuple[Job, Run]]]


def search(result: StudyResult, tuning: Tuning, ranges: Mapping[str, Ranges], train: Train) -> Iterator[Trial]:
    """Adds to ``result.trials`` those that it lacks, and yields each. ``ranges`` is by arm.

    The arms go in step, a trial each, so that their runs can be side by side. An arm's next values follow from its own
    earlier trials alone, so a search that is parallel or resumed tries the same ones.
    """
    with _optuna_hushed():
        searches = {arm: _ArmSearch(arm, own, tuning) for arm, own in ranges.items()}
        for number in range(tuning.trials):
            asked = {arm: one.ask() if number else {} for arm, one in searches.items() if not number or ranges[arm]}
            yield from _fill(result, asked, number, tuning.seeds, train)
            for arm in asked if number else ():
                searches[arm].tell(result._trials_of(arm)[number], result._rule)


def runs_left(result: StudyResult, tuning: Tuning, ranges: Mapping[str, Ranges]) -> dict[str, int]:
    """By arm, at most: values that come up again are not trained again."""
    return {
        arm: ((tuning.trials if own else 1) - len(result._trials_of(arm))) * tuning.seeds for arm, own in ranges.items()
    }


def _fill(result: StudyResult, asked: Mapping[str, Values], number: int, seeds: int, train: Train) -> Iterator[Trial]:
    jobs = []
    for arm, values in asked.items():
        earlier = result._trials_of(arm)
        if len(earlier) > number:
            continue
        same = [trial for trial in earlier if trial.values == values]
        if same:
            result.trials.append(same[0])
            yield same[0]
        else:
            jobs += [Job(arm, _FIRST_SEED + index, values, number) for index in range(seeds)]
    finished: dict[str, list[Run]] = {}
    for job, run in train(jobs):
        finished.setdefault(job.arm, []).append(run)
        if len(finished[job.arm]) == seeds:
            result.trials.append(_trial(job, finished[job.arm]))
            yield result.trials[-1]


def _trial(job: Job, runs: list[Run]) -> Trial:
    failed = [run for run in runs if run.diverged]
    if failed:
        return Trial(job.arm, job.values, None, None, next(iter(failed[0].warnings), "it diverged"))
    clean, shifted = (statistics.fmean(run.metrics[name] or 0.0 for run in runs) for name in ("clean", "shifted"))
    return Trial(job.arm, job.values, clean, shifted)


class _ArmSearch:
    """It starts from points that are spread over the ranges, and that are the same for every arm."""

    def __init__(self, arm: str, ranges: Ranges, tuning: Tuning) -> None:
        spread = max(tuning.trials // 2, _FEWEST_SPREAD_TRIALS)
        sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=spread)
        self._study, self._ranges = optuna.create_study(direction="maximize", sampler=sampler, study_name=arm), ranges
        for point in qmc.LatinHypercube(len(tuning.ranges), scramble=False, seed=0).random(spread):
            shares = dict(zip(tuning.ranges, point.tolist(), strict=True))
            self._study.enqueue_trial({name: _between(name, *ends, shares[name]) for name, ends in ranges.items()})

    def ask(self) -> Values:
        self._asked = self._study.ask()
        return {
            name: self._asked.suggest_int(name, int(low), int(high))
            if name == "rank"
            else float(f"{self._asked.suggest_float(name, low, high, log=True):.3g}")
            for name, (low, high) in self._ranges.items()
        }

    def tell(self, trial: Trial, rule: Rule) -> None:
        """One that failed counts as far beyond the limit: the sampler would learn nothing from a failure."""
        self._asked.set_constraint("clean", float("inf") if trial.shifted is None else rule.excess(trial))
        self._study.tell(self._asked, rule.gain(trial.shifted or 0.0))


def _between(name: str, low: float, high: float, share: float) -> float:
    """A rank is not on a log scale, since a direction too few costs far more than one too many."""
    return int(low + share * (high - low + 1)) if name == "rank" else low * (high / low) ** share


@contextmanager
def _optuna_hushed() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)
