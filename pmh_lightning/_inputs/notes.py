"""What the user is told of how their data was read."""

import warnings
from collections.abc import Iterable

from pmh_lightning.errors import DataWarning

_MOST_NAMED = 8


def note(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=2)


def listed(names: Iterable[object]) -> str:
    shown = list(map(repr, names))
    more = f" and {len(shown) - _MOST_NAMED} more" if len(shown) > _MOST_NAMED else ""
    return ", ".join(shown[:_MOST_NAMED]) + more
