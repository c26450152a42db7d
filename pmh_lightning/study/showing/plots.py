"""The report's figures."""

import re
from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pmh_lightning.report import figures
from pmh_lightning.study.judging.statistics import Interval
from pmh_lightning.study.judging.verdict import Verdict
from pmh_lightning.study.result import StudyResult

_CONTROL, _MARGIN = "#555f6b", "#e3e7ec"


def by_arm(result: StudyResult, metric: str, label: str) -> Figure:
    """Each arm's mean and interval, above a tick for each seed."""
    means = {arm: mean for arm, mean in result.means(metric).items() if mean}
    recommendation = result.recommendation
    chosen = recommendation.arm if recommendation else None
    figure, axes = _intervals(means, label, chosen)
    for row, arm in enumerate(means):
        values = list(result.values(metric)[arm].values())
        axes.plot(values, [row + 0.28] * len(values), "|", color=_colour(arm, chosen), alpha=0.6)
    return figure


def differences(verdict: Verdict, higher_is_better: bool, label: str) -> Figure:
    """``matched`` minus each arm, with the gains that are too small to count shaded."""
    figure, axes = _intervals(verdict.differences, label, None)
    axes.axvspan(0, verdict.margin if higher_is_better else -verdict.margin, color=_MARGIN, zorder=0)
    axes.axvline(0, color="black", linewidth=0.8)
    return figure


def robustness(result: StudyResult) -> dict[str, Figure]:
    """The score by the shift's strength or, for the data's own shifts, by each level of one such as ``noise_0.1``."""
    strengths = result._metrics_under("strength/")
    if strengths:
        steps = dict(sorted(({0.0: "clean", 1.0: "shifted"} | {float(s): f"strength/{s}" for s in strengths}).items()))
        by_step = {f"{strength:g}": metric for strength, metric in steps.items()}
        return {"strength": _curves(result, by_step, "the shift's strength", result.score, list(steps))}
    families: dict[str, dict[str, str]] = {}
    for name in result._metrics_under("shifted/"):
        match = re.fullmatch(r"(.+)_(\d+\.?\d*)", name)
        if match:
            families.setdefault(match[1], {})[match[2]] = f"shifted/{name}"
    return {
        family: _curves(
            result, {"clean": "clean"} | {k: levels[k] for k in sorted(levels, key=float)}, family, result.score
        )
        for family, levels in families.items()
        if len(levels) > 1
    }


def clean_against_shifted(result: StudyResult) -> Figure:
    clean, shifted = result.values("clean"), result.values("shifted")
    points = {arm: [(clean[arm][seed], shifted[arm][seed]) for seed in shifted[arm]] for arm in result.arms}
    return figures.scatter(points, f"clean {result.score}", f"shifted {result.score}")


def trials(result: StudyResult, shifted_label: str) -> Figure:
    """The search's, with a ring around each arm's choice, and the limit on the clean score as a line."""
    by_arm = {arm: result._trials_of(arm) for arm in dict.fromkeys([*result.arms, "erm"])}
    points = {
        arm: [(t.clean, t.shifted) for t in own if t.clean is not None and t.shifted is not None]
        for arm, own in by_arm.items()
    }
    figure = figures.scatter(points, "clean, on validation data", f"{shifted_label}, on validation data")
    axes, rule = figure.axes[0], result._rule
    for best in filter(None, map(rule.best, by_arm.values())):
        axes.plot([best.clean], [best.shifted], "o", markersize=11, markerfacecolor="none", markeredgecolor="black")  # type: ignore[arg-type]
    if rule.reference is not None and rule.limit is not None:
        axes.axvline(rule.reference - rule.gain(rule.limit), color="black", linewidth=0.8, linestyle="--")
    return figure


def geometry(result: StudyResult) -> dict[str, Figure]:
    """TDI against the Jacobian's norm, and drift by layer, where they were measured."""
    found = {}
    tdi, label = ("layout_tdi", "layout TDI") if any(result.values("layout_tdi").values()) else ("tdi", "TDI")
    norms, tdis = result.values("jacobian_norm"), result.values(tdi)
    points = {arm: [(norms[arm][s], tdis[arm][s]) for s in norms[arm] if s in tdis[arm]] for arm in result.arms}
    if any(points.values()):
        found["tdi_against_jacobian_norm"] = figures.scatter(points, "the features' Jacobian norm", label)
    layers = result._metrics_under("drift/")
    if layers:
        found["drift_by_layer"] = _curves(result, {layer: f"drift/{layer}" for layer in layers}, "", "drift")
    return found


def _curves(
    result: StudyResult, metrics: Mapping[str, str], x_label: str, y_label: str, positions: list[float] | None = None
) -> Figure:
    means = [result.means(metric) for metric in metrics.values()]
    arms = [arm for arm in result.arms if arm not in result._seedless]
    by_arm = {arm: [step[arm] for step in means] for arm in arms}
    series = {arm: [(m.mean, m.half_width) if m else None for m in steps] for arm, steps in by_arm.items()}
    return figures.curves(series, list(metrics), x_label, y_label, positions)


def _intervals(rows: Mapping[str, Interval], label: str, chosen: str | None) -> tuple[Figure, Axes]:
    figure, axes = figures.new_figure(0.9 + 0.3 * len(rows))
    for row, (arm, value) in enumerate(rows.items()):
        axes.errorbar(
            value.mean, row, xerr=value.half_width or None, fmt="o", color=_colour(arm, chosen), markersize=4, capsize=3
        )
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(max(len(rows), 1) - 0.4, -0.5)
    axes.set_xlabel(label, parse_math=False)
    axes.locator_params(axis="x", nbins=5)
    axes.ticklabel_format(axis="x", scilimits=(-3, 4))
    axes.grid(axis="x", alpha=0.25)
    return figure, axes


def _colour(arm: str, chosen: str | None) -> str:
    return figures.MATCHED if arm == chosen else _CONTROL
