"""Prints what ``pmh test`` measured. Lightning's table has a column for each loader, and is cut to pieces by many."""

from collections.abc import Mapping

from lightning.pytorch.utilities import rank_zero_only
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pmh_lightning._probing.scores import joined


@rank_zero_only
def print_scores(results: list[Mapping[str, float]]) -> None:
    table = Table("score", "value")
    for name, value in sorted(joined(results).items()):
        table.add_row(Text(name), f"{value:.6g}")
    Console().print(table)
