"""The kinds of figure that reports share. Each series keeps its colour from figure to figure."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

MATCHED = "#0b6bcb"
_COLOURS = ("#555f6b", "#e08a00", "#1a9a6c", "#b0479b", "#c62828", "#7a5cd0", "#8a6a3b", "#2aa7c0", "#7f9a1a")
_MARKERS = "os^vDP<>X"
_LONGEST_LABEL = 22
_COORDINATES_SHOWN = 64

#: A value, and half the width of its interval.
Point = tuple[float, float]


def new_figure(height: float = 3.0) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.4, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def plain(text: str) -> str:
    """Matplotlib would read what stands between two dollar signs as mathematics."""
    return text.replace("$", r"\$")


def curves(
    series: Mapping[str, Sequence[Point | None]],
    steps: Sequence[str],
    x_label: str,
    y_label: str,
    positions: Sequence[float] | None = None,
) -> Figure:
    """A line for each series through its points, of which any may be missing, with a band for their intervals."""
    figure, axes = new_figure(2.9 + 0.18 * (len(series) // 3))
    positions = range(len(steps)) if positions is None else positions
    for index, (name, points) in enumerate(series.items()):
        style = _style(name, list(series)[:index])
        present = [(x, *point) for x, point in zip(positions, points, strict=True) if point is not None]
        xs, ys, halves = torch.tensor(present, dtype=torch.float64).view(-1, 3).T.numpy()
        axes.plot(xs, ys, markersize=3.5, linewidth=1.3, **style)
        axes.fill_between(xs, ys - halves, ys + halves, color=style["color"], alpha=0.12, linewidth=0)
    are_long = sum(map(len, steps)) > 40
    labels = [plain(step if len(step) <= _LONGEST_LABEL else "…" + step[-_LONGEST_LABEL:]) for step in steps]
    axes.set_xticks(list(positions), labels, rotation=30 * are_long, ha="right" if are_long else "center", fontsize=9)
    return _finished(figure, axes, list(series), x_label, y_label)


def scatter(series: Mapping[str, Sequence[tuple[float, float]]], x_label: str, y_label: str) -> Figure:
    figure, axes = new_figure(2.9 + 0.18 * (len(series) // 3))
    for index, (name, points) in enumerate(series.items()):
        xs, ys = [x for x, _ in points], [y for _, y in points]
        axes.plot(xs, ys, linestyle="none", markersize=5, alpha=0.8, **_style(name, list(series)[:index]))
    axes.ticklabel_format(scilimits=(-3, 4))
    return _finished(figure, axes, list(series), x_label, y_label)


def samples(by_name: Mapping[str, Tensor]) -> Figure:
    """A column for each name and a row for each input. The first column is clean, and sets the scale."""
    clean = next(iter(by_name.values())).float()
    are_images = clean.ndim == 4 and clean.shape[1] in (1, 3)
    figure = Figure(figsize=(max(1.25 * len(by_name), 3), 0.3 + 1.2 * len(clean)), layout="constrained")
    grid = figure.subplots(len(clean), len(by_name), squeeze=False, sharey=False if are_images else "row")
    low, span = clean.min(), (clean.max() - clean.min()).clamp_min(1e-12)
    for column, (name, rows) in enumerate(by_name.items()):
        grid[0, column].set_title(plain(name), fontsize=10)
        for axes, row, original in zip(grid[:, column], rows.float(), clean, strict=True):
            axes.set(xticks=[], yticks=[])
            if are_images:
                image = ((row - low) / span).clamp(0, 1).expand(3, -1, -1).permute(1, 2, 0)
                axes.imshow(image.numpy(), interpolation="nearest")
            else:
                axes.plot(original.flatten()[:_COORDINATES_SHOWN], color="#b8bfc7", linewidth=1)
                axes.plot(row.flatten()[:_COORDINATES_SHOWN], color=MATCHED, linewidth=0.7)
    return figure


def strips(by_name: Mapping[str, Any]) -> Figure:
    """A row for each name, which shows its image: an array of shape ``(height, width, 3)``."""
    figure = Figure(figsize=(9, 1.45 * len(by_name)), layout="constrained")
    for axes, (name, image) in zip(figure.subplots(len(by_name), squeeze=False)[:, 0], by_name.items(), strict=True):
        axes.imshow(image, interpolation="nearest")
        axes.set_title(plain(name), fontsize=10, loc="left")
        axes.set_axis_off()
    return figure


def _style(name: str, before: list[str]) -> dict[str, Any]:
    index = sum(other != "matched" for other in before) % len(_COLOURS)
    return (
        {"color": MATCHED, "marker": "o"}
        if name == "matched"
        else {"color": _COLOURS[index], "marker": _MARKERS[index]}
    )


def _finished(figure: Figure, axes: Axes, names: list[str], x_label: str, y_label: str) -> Figure:
    axes.set(xlabel=plain(x_label), ylabel=plain(y_label))
    axes.grid(alpha=0.25)
    if len(names) > 1:
        columns = 4 if max(map(len, names)) <= 10 else 2
        labels = [plain(name).replace("_", "\u200b_", name.startswith("_")) for name in names]  # or it is left out
        figure.legend(axes.lines, labels, loc="outside upper center", ncols=columns, frameon=False, fontsize=8)
    return figure
