"""The largest data that is read, and the least that an export may sum up. All of a table is held in memory."""

from pmh_lightning.errors import PMHError

MOST_ROWS = 10_000_000
MOST_COLUMNS = 50_000
MOST_CELLS = 500_000_000
MOST_CLASSES = 10_000
MOST_PIXELS = 250_000_000
#: No number or name in an export may stand for fewer training rows than this.
FEWEST_ROWS_BEHIND_A_NUMBER = 5


def require_size(name: object, rows: int, columns: int) -> None:
    for count, most, what in (
        (rows, MOST_ROWS, "rows"),
        (columns, MOST_COLUMNS, "columns"),
        (rows * columns, MOST_CELLS, "cells"),
    ):
        if count > most:
            raise PMHError(f"{name} has {count:,} {what}, and the limit is {most:,}. Give a part of it.")


def require_cells(name: object, counted: int) -> None:
    """For a file of which only a part has been counted."""
    if counted > MOST_CELLS:
        raise PMHError(f"{name} has {counted:,} cells or more, and the limit is {MOST_CELLS:,}. Give a part of it.")
