"""Rules that choose one of a study's arms from its answers on the deployment's unlabelled samples."""

from collections.abc import Callable
from itertools import product, starmap
from statistics import fmean

from scipy.stats import entropy
from sklearn.metrics import mutual_info_score
from torch import Tensor

from pmh_lightning.arms.arm import Setting
from pmh_lightning.nuisance import Generic
from pmh_lightning.study import Run, StudyResult
from pmh_lightning.study.judging.agreement import add_agreements_of, agreement
from pmh_lightning.study.running.lineup import Lineup

#: By arm and seed, the class that a run gives to each sample.
Answers = dict[str, list[Tensor]]


def _by_a_study(answers: Answers) -> str:
    """The arms' scores on the source are not kept, so they are taken to be alike."""
    lineup = Lineup(Setting(Generic(), {"unlabelled": "target_set"}, is_classifier=True, deployment="target_set"), {})
    by_run = {(arm, seed): classes for arm, own in answers.items() for seed, classes in enumerate(own)}
    runs = [Run(arm, seed, {"val/clean": 1.0}, 0.0) for arm, seed in by_run]
    records = {arm: lineup.record(arm) for arm in answers}
    result = StudyResult({}, "accuracy", True, 0.01, 0.1, {}, [], runs=runs, is_simulated=True, records=records)
    add_agreements_of(result, by_run, {})
    assert result.recommendation is not None
    return result.recommendation.arm


def _by_the_others(measure: Callable[[Tensor, Tensor], float]) -> Callable[[Answers], str]:
    def choose(answers: Answers) -> str:
        def with_the_others(arm: str) -> float:
            others = [classes for other, own in answers.items() if other != arm for classes in own]
            return fmean(starmap(measure, product(answers[arm], others)))

        return max(answers, key=with_the_others)

    return choose


RULES: dict[str, Callable[[Answers], str]] = {
    "the study's rule": _by_a_study,
    "always the callback": lambda answers: "matched",
    "the most answers in common with the other arms": _by_the_others(lambda own, other: agreement(own, [other])),
    "the most information in common with them": _by_the_others(mutual_info_score),
    "the most even answers": lambda answers: max(
        answers, key=lambda arm: fmean(entropy(x.bincount()) for x in answers[arm])
    ),
}
