"""The tables of "When PMH helps", from the results file."""

from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any

from benchmarks.shifts.data import PAIRS, Pair
from pmh_lightning.report.tables import Table
from pmh_lightning.study.judging.recommendation import CONTROLS, TRUSTED

Case = dict[str, Any]
Measure = Callable[[Case], float]

#: The least gain over plain training, in points, with which PMH counts as having worked.
_LEAST_GAIN = 1.0
_HALVES = {"development": False, "held out": True}


def all_of(results: dict[str, Case]) -> Iterator[Table]:
    without, five = (
        {pair: results[name] for pair in PAIRS if (name := f"{regime}/{pair.name}") in results}
        for regime in ("no_labels", "five_labels")
    )
    if without:
        yield _by_data_set("No labels", without, _arms(without))
    if without and all(TRUSTED in case["accuracy"] for case in without.values()):
        yield _halves(without)
        yield _by_data_set("PMH's share", without, _SHARES, "+")
        yield _by_data_set("Rules without labels", without, _RULES)
        yield _preflight(without)
    if five:
        yield _by_data_set("Five labels a class", five, _arms(five))


def _of(arm: str) -> Measure:
    return lambda case: case["accuracy"][arm]


def _gain(arm: str, over: str) -> Measure:
    return lambda case: case["accuracy"][arm] - case["accuracy"][over]


def _arms(cases: dict[Pair, Case]) -> dict[str, Measure]:
    arms = next(iter(cases.values()))["accuracy"]
    return {arm: _of(arm) for arm in sorted(arms, key=lambda arm: arm != "recommended")}


def _by_agreement(case: Case) -> float:
    agreements = {arm: value for arm, value in case["agreement"].items() if arm not in CONTROLS}
    return case["accuracy"][max(agreements, key=agreements.get)]


_SHARES = {
    "recommended − erm": _gain("recommended", "erm"),
    "adapted − adapted_no_pmh": _gain("adapted", "adapted_no_pmh"),
    "matched − erm": _gain("matched", "erm"),
    "matched − augment_full": _gain("matched", "augment_full"),
    "matched − projection": _gain("matched", "projection"),
    "matched_linear − linear": _gain("matched_linear", "linear"),
}
_RULES = {
    "the study's rule": _of("recommended"),
    "agreement alone": _by_agreement,
    "plain training": _of("erm"),
    "each pair's best arm, in hindsight": lambda case: max(case["accuracy"][arm] for arm in case["agreement"]),
}


def _means(cases: dict[Pair, Case], measure: Measure, held_out: bool | None = None) -> dict[str, float]:
    """By data set, over its pairs."""
    values: dict[str, list[float]] = {}
    for pair, case in cases.items():
        if held_out in (None, pair.is_held_out):
            values.setdefault(pair.data_set, []).append(measure(case))
    return {name: fmean(own) for name, own in values.items()}


def _shown(value: float | None, sign: str = "") -> str:
    return "–" if value is None else f"{round(value, 1) + 0.0:{sign}.1f}".replace("-", "−")


def _by_data_set(name: str, cases: dict[Pair, Case], measures: dict[str, Measure], sign: str = "") -> Table:
    rows = []
    for label, measure in measures.items():
        means, held_out = _means(cases, measure), _means(cases, measure, held_out=True)
        values = [*means.values(), fmean(means.values()), fmean(held_out.values()) if held_out else None]
        rows.append([label, *(_shown(value, sign) for value in values)])
    return Table(name, ["", *dict.fromkeys(pair.data_set for pair in cases), "mean", "held out"], rows)


def _halves(cases: dict[Pair, Case]) -> Table:
    names, rows = list(dict.fromkeys(pair.data_set for pair in cases)), []
    for half, held_out in _HALVES.items():
        for arm in ("recommended", "erm", "own_scale"):
            if means := _means(cases, _of(arm), held_out):
                rows.append([half, arm, *(_shown(means.get(name)) for name in names), _shown(fmean(means.values()))])
    return Table("The two halves", ["pairs", "model", *names, "mean"], rows, text_columns=2)


def _preflight(cases: dict[Pair, Case]) -> Table:
    rows = []
    for status, word in (("pass", "go"), ("stop", "stop"), ("caution", "cannot tell")):
        row = [word]
        for held_out in _HALVES.values():
            said = [c for p, c in cases.items() if p.is_held_out == held_out and c["preflight"] == status]
            row.append(f"{sum(_gain('matched', 'erm')(case) >= _LEAST_GAIN for case in said)} of {len(said)}")
        rows.append(row)
    return Table("The preflight", ["the preflight said", *(f"PMH gained, {half}" for half in _HALVES)], rows)
