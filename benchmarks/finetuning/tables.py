"""The tables of "Adapt to a deployment", from the results file."""

from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any

import torch

from benchmarks.data_sets import Case, Measure, by_data_set, overall, shown
from benchmarks.finetuning.choices import RULES, Answers
from benchmarks.finetuning.data import PAIRS, REGIMES, Pair
from pmh_lightning.report.tables import Table

_TITLES = {
    "matched": "the callback",
    "augment": "the same without its penalty",
    "mcc": "MCC",
    "dan": "DAN",
    "deep_coral": "Deep CORAL",
    "deep_jdot": "DeepJDOT",
    "dann": "DANN",
    "cdan": "CDAN",
    "mdd": "MDD",
    "spa": "SPA",
    "can": "CAN",
    "self_training": "self-training",
    "batch_norm": "the deployment's BatchNorm statistics",
    "erm": "plain fine-tuning",
}
_HEADLINE = ("matched", "augment", "mcc", "batch_norm", "erm")


def all_of(results: dict[str, Any]) -> Iterator[Table]:
    by_regime = {regime: cases for regime in REGIMES if (cases := _cases(results, regime))}
    for regime, cases in by_regime.items():
        yield _by_method(regime, cases)
    if len(by_regime) == len(REGIMES) and all(set(_HEADLINE) <= set(_in_all(cases)) for cases in by_regime.values()):
        yield _summary("headline", "mean accuracy, %", by_regime, {_TITLES[m]: _accuracy(m) for m in _HEADLINE})
        rules = {name: _of_choice(rule) for name, rule in RULES.items()}
        yield _summary("rules", "", by_regime, rules | {"each pair's best arm, in hindsight": _best})


def _cases(results: dict[str, Any], regime: str) -> dict[Pair, Case]:
    """Each case has, by method, its runs on the seeds that the method has on every pair."""
    cases: dict[Pair, Case] = {}
    for pair in PAIRS:
        for name in sorted(name for name in results if name.startswith(f"{regime}/{pair.name}/")):
            cases.setdefault(pair, {}).setdefault(name.split("/")[2], []).append(results[name])
    for case in cases.values():
        if "erm" in case:  # a network without BatchNorm is left as it is
            case.setdefault("batch_norm", [{"accuracy": run["accuracy"]} for run in case["erm"]])
    for method in _in_all(cases):
        seeds = min(len(case[method]) for case in cases.values())
        for case in cases.values():
            del case[method][seeds:]
    return cases


def _by_method(regime: str, cases: dict[Pair, Case]) -> Table:
    methods, case = _in_all(cases), next(iter(cases.values()))
    table = by_data_set(regime, cases, {_TITLES[method]: _accuracy(method) for method in methods})
    rows = [[*row, str(len(case[method]))] for method, row in zip(methods, table.rows, strict=True)]
    return Table(regime, [*table.header, "seeds"], rows)


def _in_all(cases: dict[Pair, Case]) -> list[str]:
    return [method for method in _TITLES if cases and all(method in case for case in cases.values())]


def _accuracy(method: str) -> Measure:
    return lambda case: fmean(run["accuracy"] for run in case[method])


def _answers(case: Case) -> Answers:
    arms = {arm: runs for arm, runs in case.items() if "answers" in runs[0]}
    return {arm: [torch.tensor(list(map(int, run["answers"]))) for run in runs] for arm, runs in arms.items()}


def _of_choice(rule: Callable[[Answers], str]) -> Measure:
    return lambda case: _accuracy(rule(_answers(case)))(case)


def _best(case: Case) -> float:
    return max(_accuracy(arm)(case) for arm in _answers(case))


def _summary(name: str, corner: str, by_regime: dict[str, dict[Pair, Case]], measures: dict[str, Measure]) -> Table:
    columns = [(regime, held_out) for regime in by_regime for held_out in (None, True)]
    rows = [
        [label, *shown(overall(by_regime[regime], measure, held_out) for regime, held_out in columns)]
        for label, measure in measures.items()
    ]
    return Table(name, [corner, *("held out" if held else f"{regime} shares" for regime, held in columns)], rows)
