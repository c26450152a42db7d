"""Tells the user's pass from ours. Callbacks nest, so a hook compares the running pass with its own."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class OwnPass:
    """A pass of ours, over ``rows`` of the user's batch, or over all of them if that is None."""

    rows: Tensor | None


class _Running(threading.local):
    #: None in the user's own pass.
    now: OwnPass | None = None


running = _Running()


@contextmanager
def own_pass(rows: Tensor | None = None) -> Iterator[None]:
    """Mark a pass as ours. It runs uncompiled, as each kind of pass would need a graph of its own."""
    before, running.now = running.now, OwnPass(rows)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        running.now = before
