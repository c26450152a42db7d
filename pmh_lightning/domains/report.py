"""The report's description of how the deployment differs from the source."""

import base64
import io
from typing import Any

from matplotlib.image import imread

from pmh_lightning.domains.card import DataCard
from pmh_lightning.report import figures
from pmh_lightning.report.page import Plot, Section
from pmh_lightning.report.tables import Table

_SIDES = ["source", "deployment"]
_MOST_CLASSES = 20


def shift_section(card: DataCard) -> Section:
    shift = card.shift
    text = ["The source has {:,} samples, and the deployment has {:,}.".format(*shift["rows"])]
    tables, plots, notes = [_labels(shift)], [], []
    if "columns" in shift:
        text.append(
            f"Of the {shift['columns']:,} columns that the model reads, {shift['moved']:,} moved by more than chance "
            f"would explain, and {shift['columns_with_gaps']:,} lack values."
        )
        tables = [_columns(shift["farthest"]), *tables, _missing(shift["missing"])]
        notes.append(
            "The columns that moved most come first, with their mean ± standard deviation or the share of the category "
            "that changed most. The distance is the largest difference between the sides in the share of rows below "
            "any value, or in one category: 0 is alike, and 1 is wholly apart. A change in the classes' shares moves "
            "the columns too."
        )
    if "images" in shift:
        strips = {side: imread(io.BytesIO(base64.b64decode(jpeg)), "jpeg") for side, jpeg in shift["images"].items()}
        plots.append(Plot("sides", "A few images from each side", figures.strips(strips), is_wide=True))
    return Section("The shift", text=[" ".join(text)], tables=[t for t in tables if t.rows], plots=plots, notes=notes)


def _columns(farthest: list[dict[str, Any]]) -> Table:
    def sides(column: dict[str, Any]) -> list[str]:
        if "category" in column:
            return [f"{column['category']}: {share:.0%}" for share in column["shares"]]
        return ["{:.4g} ± {:.3g}".format(*moments) if moments else "–" for moments in column["moments"]]

    rows = [[c["name"], *sides(c), f"{c['distance']:.2f}", "yes" if c["has_moved"] else "no"] for c in farthest]
    return Table("moved_columns", ["column", *_SIDES, "distance", "beyond chance"], rows)


def _labels(shift: dict[str, Any]) -> Table:
    if "quantiles" in shift:
        rows = [
            [name, *(f"{side[place]:.4g}" if side else "no labels" for side in shift["quantiles"])]
            for place, name in enumerate(["5th percentile", "median", "95th percentile"])
        ]
        return Table("label", ["label", *_SIDES], rows)
    counts = shift["class_counts"]
    totals = [sum(side) for side in zip(*counts.values(), strict=True)]
    shares = {
        name: [n / total if total else None for n, total in zip(counts[name], totals, strict=True)] for name in counts
    }
    shown = set(sorted(shares, key=lambda name: -abs((shares[name][0] or 0) - (shares[name][1] or 0)))[:_MOST_CLASSES])
    rows = [
        [name, *("no labels" if s is None else f"{s:.1%}" for s in shares[name])] for name in shares if name in shown
    ]
    which = "class" if len(shown) == len(shares) else f"class (the {len(shown)} of {len(shares):,} that changed most)"
    return Table("class_shares", [which, *_SIDES], rows)


def _missing(shares: dict[str, list[float]]) -> Table:
    rows = [
        [name, *(f"{share:.1%}" if share >= 0.001 or not share else "<0.1%" for share in shares[name])]
        for name in shares
    ]
    return Table("missing_values", ["missing values", *_SIDES], rows)
