"""The report's figures."""

from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pmh_lightning.study.result import StudyResult
from pmh_lightning.study.statistics import Interval
from pmh_lightning.study.verdict import Verdict

_MATCHED, _CONTROL, _MARGIN = "#0b6bcb", "#555f6b", "#e3e7ec"


def by_arm(result: StudyResult, metric: str, label: str) -> Figure:
    """Each arm's mean and interval, above a tick for each seed."""
    means = {arm: mean for arm, mean in result.means(metric).items() if mean}
    figure, axes = _intervals(means, label)
    for row, arm in enumerate(means):
        values = list(result.values(metric)[arm].values())
        axes.plot(values, [row + 0.28] * len(values), "|", color=_colour(arm), alpha=0.6)
    return figure


def differences(verdict: Verdict, higher_is_better: bool, label: str) -> Figure:
    """``matched`` minus each arm, with the gains that are too small to count shaded."""
    figure, axes = _intervals(verdict.differences, label)
    axes.axvspan(0, verdict.margin if higher_is_better else -verdict.margin, color=_MARGIN, zorder=0)
    axes.axvline(0, color="black", linewidth=0.8)
    return figure


def _intervals(rows: Mapping[str, Interval], label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.4, 0.9 + 0.36 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for row, (arm, value) in enumerate(rows.items()):
        half = value.high - value.mean if value.count > 1 else None
        axes.errorbar(value.mean, row, xerr=half, fmt="o", color=_colour(arm), markersize=4, capsize=3)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(max(len(rows), 1) - 0.4, -0.5)
    axes.set_xlabel(label, parse_math=False)
    axes.locator_params(axis="x", nbins=5)
    axes.ticklabel_format(axis="x", scilimits=(-3, 4))
    axes.grid(axis="x", alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _colour(arm: str) -> str:
    return _MATCHED if arm == "matched" else _CONTROL
