"""From one model's measurements to ratios over its plain step, and from those to the tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.steps import CYCLE, Measurements
from pmh_lightning.report.tables import Table

#: The hand-written step that a variant is also compared with.
BY_HAND = {"paired": "paired by hand"}


def ratios_of(measured: Measurements) -> dict[str, Any]:
    """A time is its quartiles over cycles, in each of which every variant has taken as many steps."""
    cycles = {name: np.reshape(seconds, (-1, CYCLE)).sum(axis=1) for name, seconds in measured.seconds.items()}
    operations = {name: float(np.mean(counts)) for name, counts in measured.operations.items()}

    def quartiles(name: str, reference: str) -> list[float]:
        return np.quantile(cycles[name] / cycles[reference], [0.25, 0.5, 0.75]).round(3).tolist()

    variants: dict[str, dict[str, Any]] = {}
    for name in cycles.keys() - {"plain"}:
        memory = measured.peak_bytes[name] / measured.peak_bytes["plain"]
        variants[name] = {"time": quartiles(name, "plain"), "memory": round(memory, 3)}
        if operations:
            variants[name]["operations"] = round(operations[name] / operations["plain"], 3)
        if name in BY_HAND:
            variants[f"{name} / {BY_HAND[name]}"] = {"time": quartiles(name, BY_HAND[name])}
    return {
        "milliseconds": round(1e3 * float(np.median(cycles["plain"])) / CYCLE, 3),
        "operations": operations.get("plain"),
        "megabytes": round(measured.peak_bytes["plain"] / 1e6, 3),
        "variants": dict(sorted(variants.items())),
    }


def tables(models: dict[str, dict[str, Any]]) -> Iterator[Table]:
    """One for each measure that was taken, with a column for each model."""
    plains = {
        "time": ("milliseconds", "plain, ms"),
        "operations": ("operations", "plain"),
        "memory": ("megabytes", "plain, MB"),
    }
    for measure, (key, label) in plains.items():
        names = sorted({name for m in models.values() for name, found in m["variants"].items() if measure in found})
        rows = [[name, *(_cell(m["variants"].get(name, {}).get(measure)) for m in models.values())] for name in names]
        if rows:
            yield Table(measure, ["", *models], [[label, *(f"{m[key]:.4g}" for m in models.values())], *rows])


def _cell(value: float | list[float] | None) -> str:
    if isinstance(value, list):
        return f"{value[1]:.2f} ({value[0]:.2f}–{value[2]:.2f})"
    return "" if value is None else f"{value:.2f}"
