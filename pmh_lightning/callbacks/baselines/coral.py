from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Generator, Tensor

from pmh_lightning._batches.reading import Rows, require_rereadable
from pmh_lightning._engine import DryRun, LightningLoop
from pmh_lightning._probing.features import PooledFeatures
from pmh_lightning._probing.random_batches import RandomBatches
from pmh_lightning.callbacks.baselines.base import Step, TrainingBaseline
from pmh_lightning.errors import PMHError, require_number
from pmh_lightning.randomness import derive_seed


class DeepCORAL(TrainingBaseline):
    """A callback for Deep CORAL (Sun and Saenko, 2016), which aligns the feature covariances of two domains.

    It adds ``weight · ‖C_source − C_target‖²_F / 4d²`` to the loss, where each C is the covariance of d features.

    Args:
        target: Samples of the deployment, which need no labels. A batch of them is drawn for each training step. Pass a
            DataLoader, a Dataset, a tensor, or the name under which the DataModule holds one.
        weight: The factor that the penalty is multiplied by before it joins the loss.
        encoder: The dotted name of the submodule or method that makes the features. By default it is the first
            submodule with parameters that ``training_step`` calls.
        layers: The dotted names or globs of the submodules whose outputs are the features. By default the features are
            what enters the task head. Sequences and feature maps are averaged over their positions.

    Raises:
        PMHError: If ``weight`` is negative, or if ``target`` can be read only once.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> trainer = Trainer(callbacks=[DeepCORAL(target=torch.randn(100, 8))])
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
        self._batches: RandomBatches | None = RandomBatches(
            LightningLoop(trainer), "target", self.target, fewest_rows=2
        )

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
                raise PMHError(
                    "DeepCORAL: a training step gave a loss without calling the encoder. Pass the submodule that it "
                    "calls as `encoder`."
                )
            return torch.stack(list(map(coral_distance, source.layers, target.layers))).mean()

        return self._penalised(output, penalty, self.weight)


def coral_distance(source: Tensor, target: Tensor) -> Tensor:
    """Computed from inner products of samples, with no d×d matrix. One sample has no covariance, and gives 0."""
    if min(len(source), len(target)) < 2:
        return 0 * source.sum()
    with torch.autocast(source.device.type, enabled=False):
        a, b = ((rows - rows.mean(dim=0)) / (len(rows) - 1) ** 0.5 for rows in (source, target))
        squared = (a @ a.T).square().sum() + (b @ b.T).square().sum() - 2 * (a @ b.T).square().sum()
    return squared / (4 * source.shape[1] ** 2)
