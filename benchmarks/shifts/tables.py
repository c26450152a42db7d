"""The tables of "When PMH helps", from the results file."""

from collections.abc import Iterator

from benchmarks.data_sets import HALVES, Case, Measure, by_data_set, data_sets_in, means_by_data_set, overall, shown
from benchmarks.shifts.data import PAIRS, Pair
from benchmarks.shifts.regimes import REGIMES, NewRows
from pmh_lightning.report.tables import Table

#: The least gain over plain training, in points, with which PMH counts as having worked. It is a study's margin.
_LEAST_GAIN = 1.0
#: In points: how far the recommendation may trail the linear model in a single case.
_MOST_BEHIND = 3
_HEADLINE = {
    "the recommended model": "recommended",
    "a linear model, each side scaled by itself": "own_scale",
    "a network with PMH": "matched",
    "the same with augmentation of every sample": "augment_full",
    "the same, trained plainly": "erm",
}


def all_of(results: dict[str, Case]) -> Iterator[Table]:
    by_regime = {
        regime: {pair: results[f"{regime}/{pair.name}"] for pair in PAIRS if f"{regime}/{pair.name}" in results}
        for regime in REGIMES
    }
    without, five = by_regime["no_labels"], by_regime["five_labels"]
    on_new_rows = {name: cases for name, cases in by_regime.items() if cases and isinstance(REGIMES[name], NewRows)}
    if on_new_rows:
        yield _regimes(on_new_rows)
    if without:
        yield by_data_set("no_labels", without, _arms(without))
    if without and all(
        {"adapted_no_pmh", "wrong", *_HEADLINE.values()} <= c["accuracy"].keys() for c in without.values()
    ):
        yield _halves(without)
        yield by_data_set("share_of_pmh", without, _SHARES, "+")
        yield by_data_set("rules", without, _RULES)
        yield _preflight(without)
        yield _headline(without)
    if five:
        yield by_data_set("five_labels", five, _arms(five))


def _of(arm: str) -> Measure:
    return lambda case: case["accuracy"][arm]


def _gain(arm: str, over: str) -> Measure:
    return lambda case: case["accuracy"][arm] - case["accuracy"][over]


def _arms(cases: dict[Pair, Case]) -> dict[str, Measure]:
    """Those that every case has, the best on the development pairs first."""
    arms = set.intersection(*(set(case["accuracy"]) for case in cases.values())) - {"among_networks"}
    scores = {arm: overall(cases, _of(arm), held_out=False) or 0.0 for arm in arms}
    return {arm: _of(arm) for arm in sorted(arms, key=lambda arm: (arm != "recommended", -scores[arm], arm))}


_SHARES = {
    f"{arm} − {over}": _gain(arm, over)
    for arm, over in (
        ("recommended", "erm"),
        ("adapted", "adapted_no_pmh"),
        ("matched", "erm"),
        ("matched", "augment"),
        ("matched", "augment_full"),
        ("matched", "projection"),
        ("matched", "wrong"),
        ("matched_linear", "linear"),
    )
}
_RULES = {
    "the study's rule": _of("recommended"),
    "agreement among the networks": _of("among_networks"),
    "plain training": _of("erm"),
    "each pair's best arm, in hindsight": lambda case: max(
        score for arm, score in case["accuracy"].items() if not arm.startswith("skada")
    ),
}


def _regimes(by_regime: dict[str, dict[Pair, Case]]) -> Table:
    """The recommended model's gain over the plain linear one."""
    gain, rows = _gain("recommended", "linear"), []
    data_sets = list(dict.fromkeys(name for cases in by_regime.values() for name in data_sets_in(cases)))
    for regime, cases in by_regime.items():
        gains = [gain(case) for case in cases.values()]
        means = [
            *map(means_by_data_set(cases, gain).get, data_sets),
            overall(cases, gain),
            overall(cases, gain, held_out=True),
        ]
        behind = f"{sum(found < -_MOST_BEHIND for found in gains)} of {len(gains)}"
        rows.append([regime.replace("_", " "), *shown([*means, min(gains)], "+"), behind])
    return Table("regimes", ["", *data_sets, "mean", "held out", "worst case", f"over {_MOST_BEHIND} behind"], rows)


def _halves(cases: dict[Pair, Case]) -> Table:
    rows = [
        [half, arm, *shown(map(means_by_data_set(cases, _of(arm), held_out).get, data_sets_in(cases)))]
        for half, held_out in HALVES.items()
        for arm in ("recommended", "own_scale", "erm")
    ]
    return Table("halves", ["pairs", "model", *data_sets_in(cases)], rows, text_columns=2)


def _preflight(cases: dict[Pair, Case]) -> Table:
    rows = []
    for status, word in (("pass", "go"), ("stop", "stop"), ("caution", "cannot tell")):
        row = [word]
        for held_out in HALVES.values():
            said = [c for pair, c in cases.items() if pair.is_held_out == held_out and c["preflight"] == status]
            row.append(f"{sum(_gain('matched', 'erm')(case) >= _LEAST_GAIN for case in said)} of {len(said)}")
        rows.append(row)
    return Table("preflight", ["the preflight said", *(f"PMH gained, {half}" for half in HALVES)], rows)


def _headline(cases: dict[Pair, Case]) -> Table:
    rows = [
        [words, *shown(overall(cases, _of(arm), held_out) for held_out in (None, True))]
        for words, arm in _HEADLINE.items()
    ]
    return Table("headline", ["mean accuracy, %", "all pairs", "held-out pairs"], rows)
