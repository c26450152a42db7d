from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from pmh_lightning._batches.pooling import one_vector_a_row
from pmh_lightning._engine import Call, Passes, Plan, StopPass
from pmh_lightning.penalty import as_rows


class PooledFeatures:
    """A handler that reads φ in one call of the encoder, as one vector a sample. It may then end a dry run."""

    def __init__(self, *, ends_pass: bool = False) -> None:
        self._ends_pass = ends_pass
        self.layers: list[Tensor] = []

    @contextmanager
    def __call__(self, plan: Plan, call: Call) -> Iterator[Call]:
        passes = Passes(plan, call)
        with passes.first() as hooked:
            yield hooked
        tokens = plan.tokens_in(call)
        self.layers = [as_rows(one_vector_a_row(layer, tokens)) for layer in passes.first_features()]
        if self._ends_pass:
            raise StopPass
