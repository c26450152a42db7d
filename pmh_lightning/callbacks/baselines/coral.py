from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Generator, Tensor

from pmh_lightning._batches.pooling import one_vector_a_row
from pmh_lightning._batches.reading import Rows, require_rereadable
from pmh_lightning._core.randomness import derive_seed
from pmh_lightning.callbacks.baselines.base import Step, TrainingBaseline
from pmh_lightning.callbacks.call import Call
from pmh_lightning.callbacks.draws import Draws
from pmh_lightning.callbacks.passes import Passes
from pmh_lightning.callbacks.plan import Plan
from pmh_lightning.callbacks.rehearsal import Enough, Rehearsal
from pmh_lightning.callbacks.repeats import repeat_state
from pmh_lightning.callbacks.watcher import first_call_only
from pmh_lightning.errors import PMHError, require_number
from pmh_lightning.penalty import as_rows


class DeepCORAL(TrainingBaseline):
    """Adds ``weight · ‖C_source − C_target‖²_F / 4d²``, for the covariances of φ (Sun and Saenko, 2016).

    Args:
        target: Rows of the deployment domain, which need no labels, given as ``Estimated`` takes them. A batch of them
            is drawn for each step.
        weight: The penalty's.
        encoder: As for ``PMHCallback``.
        layers: As for ``PMHCallback``. Sequences and feature maps are averaged over their positions.
    """

    _log_name = "coral"

    def __init__(
        self,
        target: Rows,
        *,
        weight: float = 1.0,
        encoder: str | None = None,
        layers: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__(encoder, layers, None)
        require_number("weight", weight)
        require_rereadable("target", target)
        self.target, self.weight = target, weight

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._draws: Draws | None = Draws(trainer, "target", self.target, fewest_rows=2)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._draws = None

    def _step(self, step: Step, rehearsal: Rehearsal, generator: Generator) -> Any:
        source, target = _Features(stops=False), _Features(stops=True)
        assert self._draws is not None
        rehearsal.run(self._draws.batch(rehearsal, derive_seed(generator.initial_seed(), "target")), target.handle)
        with self._watcher.watching(first_call_only(source.handle)):
            output = step()

        def penalty(loss: Tensor) -> Tensor:
            if not source.layers or not target.layers:
                raise PMHError("DeepCORAL: a step gave a loss without calling the encoder. Name the one that it calls.")
            return torch.stack(list(map(coral_distance, source.layers, target.layers))).mean()

        return self._penalised(output, penalty, self.weight)


def coral_distance(source: Tensor, target: Tensor) -> Tensor:
    """From inner products of rows, in O(rows² · d) and with no d×d matrix. One row has no covariance, and gives 0."""
    if min(len(source), len(target)) < 2:
        return 0 * source.sum()
    with torch.autocast(source.device.type, enabled=False):
        a, b = ((rows - rows.mean(dim=0)) / (len(rows) - 1) ** 0.5 for rows in (source, target))
        squared = (a @ a.T).square().sum() + (b @ b.T).square().sum() - 2 * (a @ b.T).square().sum()
    return squared / (4 * source.shape[1] ** 2)


class _Features:
    def __init__(self, stops: bool) -> None:
        self._stops = stops
        self.layers: list[Tensor] = []

    @contextmanager
    def handle(self, plan: Plan, call: Call) -> Iterator[Call]:
        if not self._stops and repeat_state.current is not None:
            yield call
            return
        passes = Passes(plan, call, None, differentiable=False)
        with passes.first() as hooked:
            yield hooked
        tokens = plan.tokens_in(call)
        self.layers = [as_rows(one_vector_a_row(layer, tokens)) for layer in passes.first_features()]
        if self._stops:
            raise Enough
