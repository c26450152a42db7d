"""Tells the user's pass from ours."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Repeat:
    """A pass of ours, over ``rows`` of the user's batch; None is all of them."""

    rows: Tensor | None


class _RepeatState(threading.local):
    #: None in the user's own pass. Hooks compare it with the pass that they belong to, as callbacks may nest.
    current: Repeat | None = None


repeat_state = _RepeatState()


@contextmanager
def repeating(rows: Tensor | None = None) -> Iterator[None]:
    """Mark a pass as ours. It runs uncompiled, as each kind of pass would need a graph of its own."""
    before, repeat_state.current = repeat_state.current, Repeat(rows)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        repeat_state.current = before
