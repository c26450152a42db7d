"""Pairs of domains, the file of their results, and means in which each data set counts the same."""

import argparse
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from pmh_lightning._storage.files import write_whole
from pmh_lightning.report.tables import Table

Case = dict[str, Any]
Measure = Callable[[Case], float]
#: By a pair of domains, which has a ``data_set`` and says whether it ``is_held_out``.
Cases = Mapping[Any, Case]

HALVES = {"development": False, "held out": True}


@dataclass(frozen=True)
class DomainPair:
    """``is_held_out`` is for every second pair of a data set: no default was chosen on those."""

    data_set: str
    source: str
    deployment: str
    is_held_out: bool

    @property
    def name(self) -> str:
        return f"{self.data_set}-{self.source}-{self.deployment}"

    def is_in(self, half: str | None) -> bool:
        """``half`` is the value of ``--half``."""
        return half in (None, "held-out" if self.is_held_out else "development")


def parser_for(name: str, description: str | None, results: Path, *, work: str, only: str) -> argparse.ArgumentParser:
    """The options that the benchmarks of pairs share. ``work`` and ``only`` are those options' help."""
    parser = argparse.ArgumentParser(f"python -m benchmarks.{name}", description=description)
    parser.add_argument("--data", type=Path, help="The folder of the data sets. Without it, nothing is measured.")
    parser.add_argument("--work", type=Path, default=Path("runs", name), help=work)
    parser.add_argument("--results", type=Path, default=results, help="By default, the published results.")
    parser.add_argument("--only", nargs="+", default=["*"], help=only)
    parser.add_argument("--half", choices=["development", "held-out"], help="By default, both.")
    return parser


def write_results(path: Path, results: Mapping[str, Any]) -> None:
    """An entry a line, in order, so that a new measurement is a small change to the file."""
    lines = (f"{json.dumps(key)}: {json.dumps(results[key])}" for key in sorted(results))
    write_whole(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def means_by_data_set(cases: Cases, measure: Measure, held_out: bool | None = None) -> dict[str, float]:
    """By data set, over its pairs."""
    values: dict[str, list[float]] = {}
    for pair, case in cases.items():
        if held_out in (None, pair.is_held_out):
            values.setdefault(pair.data_set, []).append(measure(case))
    return {name: fmean(own) for name, own in values.items()}


def overall(cases: Cases, measure: Measure, held_out: bool | None = None) -> float | None:
    """Each data set counts the same, however many pairs it has."""
    means = means_by_data_set(cases, measure, held_out)
    return fmean(means.values()) if means else None


def shown(values: Iterable[float | None], sign: str = "") -> list[str]:
    return ["–" if value is None else f"{round(value, 1) + 0.0:{sign}.1f}".replace("-", "−") for value in values]


def data_sets_in(cases: Cases) -> list[str]:
    return list(dict.fromkeys(pair.data_set for pair in cases))


def by_data_set(name: str, cases: Cases, measures: dict[str, Measure], sign: str = "") -> Table:
    rows = []
    for label, measure in measures.items():
        means = (overall(cases, measure, held_out) for held_out in (None, *HALVES.values()))
        rows.append([label, *shown([*means_by_data_set(cases, measure).values(), *means], sign)])
    return Table(name, ["", *data_sets_in(cases), "mean", *HALVES], rows)
