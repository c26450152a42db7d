"""The plain ways to use deployment samples: guess their labels, train on their labels, or normalise by them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Generator, Tensor
from torch.nn import functional as F

from pmh_lightning._batches.reading import Rows, require_rereadable
from pmh_lightning._engine import (
    Call,
    DryRun,
    Interceptor,
    LightningLoop,
    Observations,
    Plan,
    Predictions,
    StopPass,
    loss_of,
)
from pmh_lightning._probing.guesses import class_logits
from pmh_lightning._probing.random_batches import RandomBatches
from pmh_lightning.callbacks.baselines.base import Baseline, Step, TrainingBaseline
from pmh_lightning.errors import PMHError, require_count, require_number
from pmh_lightning.randomness import derive_seed


class SelfTraining(TrainingBaseline):
    """A callback that also trains a classifier on its own guesses for the deployment's unlabelled samples.

    Each training step draws a batch of those samples, and adds the cross-entropy of the surer half of each guessed
    class. It can stand beside a ``PMHCallback`` in one Trainer.

    Args:
        target: Samples of the deployment. Any labels that they have are not read. Pass a DataLoader, a Dataset, a
            tensor, or the name under which the DataModule holds one.
        weight: The weight of the guesses' loss beside the task's loss.
        warmup: The share of training during which the model learns from labels alone.
        output: The dotted name of the submodule that gives the predictions. By default it is the last one with a weight
            matrix.
        encoder: The dotted name of the submodule or method that makes the features. By default it is the first
            submodule with parameters that ``training_step`` calls.

    Raises:
        PMHError: If an argument is out of range or, once training starts, if its length is unknown or the model gives
            no logits for each sample.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> trainer = Trainer(callbacks=[SelfTraining(target=torch.randn(100, 8), warmup=0.5)])
    """

    _log_name = "self_training"

    def __init__(
        self,
        target: Rows,
        *,
        weight: float = 1.0,
        warmup: float = 0.3,
        output: str | None = None,
        encoder: str | None = None,
    ) -> None:
        super().__init__(encoder, None, None)
        require_number("weight", weight)
        require_number("warmup", warmup, at_most=0.99)
        require_rereadable("target", target)
        self.target, self.weight, self.warmup, self.output = target, weight, warmup, output

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps = trainer.estimated_stepping_batches
        if self.warmup and not 0 <= steps < torch.inf:
            raise PMHError(
                "`warmup`: it is a share of training, whose length is unknown. Set `max_steps` or `max_epochs`."
            )
        self._first_step = int(self.warmup * steps) if self.warmup else 0
        self._batches: RandomBatches | None = RandomBatches(
            LightningLoop(trainer), "target", self.target, fewest_rows=2
        )
        self._predictions: Predictions | None = Predictions(pl_module, self.output)
        self._has_guessed = False

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._batches = self._predictions = None

    def _step(self, step: Step, dry_run: DryRun, generator: Generator) -> Any:
        is_warming_up = dry_run.trainer.global_step < self._first_step
        if is_warming_up and self._has_guessed:  # it guesses once at the start, so that a mistake shows early
            return step()
        assert self._batches is not None
        assert self._predictions is not None
        batch = self._batches.batch(dry_run, derive_seed(generator.initial_seed(), "target"))
        logits, self._has_guessed = class_logits(self._predictions, dry_run, batch), True
        return step() if is_warming_up else self._penalised(step(), lambda _: loss_of_guesses(logits), self.weight)


def loss_of_guesses(logits: Tensor) -> Tensor:
    """Taking each class's surer half, and not the batch's, keeps an easy class from swallowing the others."""
    guesses = logits.argmax(dim=1)
    losses = F.cross_entropy(logits, guesses, reduction="none")
    is_alike = guesses[:, None] == guesses
    is_kept = 2 * (is_alike & (losses < losses[:, None])).sum(dim=1) < is_alike.sum(dim=1)
    return (losses * is_kept).sum() / is_kept.sum()


class JointTraining(TrainingBaseline):
    """A callback that adds the module's own loss on a batch of labelled deployment samples to each training step.

    Args:
        labelled: The labelled samples of the deployment, in the form of the training data. Pass a DataLoader, a
            Dataset, or the name under which the DataModule holds one.
        weight: The weight of their loss beside that of the training batch.
        encoder: The dotted name of the submodule or method that makes the features. By default it is the first
            submodule with parameters that ``training_step`` calls.

    Raises:
        PMHError: If ``weight`` is negative or, once training starts, if there are fewer than two samples.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> from torch.utils.data import TensorDataset
        >>> labelled = TensorDataset(torch.randn(20, 8), torch.arange(20) % 2)
        >>> trainer = Trainer(callbacks=[JointTraining(labelled)])
    """

    _log_name = "joint"

    def __init__(self, labelled: Rows, *, weight: float = 1.0, encoder: str | None = None) -> None:
        super().__init__(encoder, None, None)
        require_number("weight", weight)
        require_rereadable("labelled", labelled)
        self.labelled, self.weight = labelled, weight

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._batches: RandomBatches | None = RandomBatches(
            LightningLoop(trainer), "labelled", self.labelled, fewest_rows=2
        )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._batches = None

    def _step(self, step: Step, dry_run: DryRun, generator: Generator) -> Any:
        assert self._batches is not None
        loss = loss_of(dry_run.run(self._batches.batch(dry_run, derive_seed(generator.initial_seed(), "labelled"))))
        return step() if loss is None else self._penalised(step(), lambda _: loss, self.weight)


class AdaptiveBatchNorm(Baseline):
    """A callback that gives the encoder's BatchNorm layers the statistics of the deployment.

    It does so before each validation and at the end of training. The weights train as they would without it, but the
    model that results is for the deployment, and may do worse on the source. It can stand beside a ``PMHCallback`` in
    one Trainer.

    Args:
        target: Samples of the deployment, which need no labels. Pass a DataLoader, a Dataset, a tensor, or the name
            under which the DataModule holds one.
        batches: The number of random batches that the statistics are taken from.
        encoder: The dotted name of the submodule or method that makes the features. By default it is the first
            submodule with parameters that ``training_step`` calls.

    Raises:
        PMHError: If ``batches`` is below 1 or, once training starts, if the encoder has no BatchNorm layer that keeps
            running statistics.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> trainer = Trainer(callbacks=[AdaptiveBatchNorm(target=torch.randn(100, 8))])
    """

    def __init__(self, target: Rows, *, batches: int = 16, encoder: str | None = None) -> None:
        super().__init__(encoder, None, None)
        require_rereadable("target", target)
        require_count("batches", batches)
        self.target, self.batches = target, batches
        self._dry_run: DryRun | None = None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._dry_run is None:
            interceptor = Interceptor(pl_module, self._names, self._approve, needs_gradient=False)
            self._dry_run = DryRun(trainer, interceptor, batch, batch_idx)
            self._batches: RandomBatches | None = RandomBatches(
                LightningLoop(trainer), "target", self.target, fewest_rows=2
            )
            self._dry_run.discover()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._adapt()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._adapt()
        self._dry_run = self._batches = None

    def _approve(self, plan: Plan, observations: Observations) -> None:
        if not _tracking(plan):
            raise PMHError(
                f"AdaptiveBatchNorm: {plan.encoder} has no BatchNorm with running statistics. Leave this callback out."
            )

    def _adapt(self) -> None:
        if (dry_run := self._dry_run) is None or self._batches is None:
            return
        layers = _tracking(dry_run.discover())
        seen: list[list[Tensor]] = [[] for _ in layers]

        @contextmanager
        def keep(plan: Plan, call: Call) -> Iterator[Call]:
            yield call
            for layer, own in zip(layers, seen, strict=True):
                own.append(torch.stack([layer.running_mean, layer.running_var]))
            raise StopPass

        with dry_run.steady():  # which sets each layer's momentum to 1
            for layer in layers:
                layer.training = True
            for index in range(self.batches):
                dry_run.run(self._batches.batch(dry_run, derive_seed("batch norm", index)), keep)
        for layer, own in zip(layers, seen, strict=True):
            mean, variance = torch.stack(own).mean(dim=0)
            layer.running_mean.copy_(mean)
            layer.running_var.copy_(variance)


def _tracking(plan: Plan) -> list[Any]:
    return [layer for layer in plan.batch_norms if layer.running_mean is not None]
