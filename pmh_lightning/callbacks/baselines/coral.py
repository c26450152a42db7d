from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Generator, Tensor

from pmh_lightning._batches.reading import Rows, require_rereadable
from pmh_lightning._core.randomness import derive_seed
from pmh_lightning._engine import DryRun
from pmh_lightning.callbacks.baselines.base import Step, TrainingBaseline
from pmh_lightning.callbacks.common.features import PooledFeatures
from pmh_lightning.callbacks.common.random_batches import RandomBatches
from pmh_lightning.errors import PMHError, require_number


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
        self._batches: RandomBatches | None = RandomBatches(trainer, "target", self.target, fewest_rows=2)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._batches = None

    def _step(self, step: Step, dry_run: DryRun, generator: Generator) -> Any:
        source, target = PooledFeatures(), PooledFeatures(ends_pass=True)
        assert self._batches is not None
        dry_run.run(self._batches.batch(dry_run, derive_seed(generator.initial_seed(), "target")), target)
        with self._interceptor.intercepting(source, first_call_only=True):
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
