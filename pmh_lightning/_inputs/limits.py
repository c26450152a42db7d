"""The largest data that is read. All of a table is held in memory."""

from pmh_lightning.errors import PMHError

MOST_ROWS = 10_000_000
MOST_COLUMNS = 50_000
MOST_CELLS = 500_000_000
MOST_CLASSES = 10_000
MOST_PIXELS = 250_000_000


def require_size(name: object, rows: int, columns: int) -> None:
    for count, most, what in (
        (rows, MOST_ROWS, "rows"),
        (columns, MOST_COLUMNS, "columns"),
        (rows * columns, MOST_CELLS, "cells"),
    ):
        if count > most:
            raise PMHError(f"{name} has {count:,} {what}, and the limit is {most:,}. Give a part of it.")
