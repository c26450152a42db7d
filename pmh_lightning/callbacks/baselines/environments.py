"""Baselines that need each sample's loss and its environment."""

import warnings
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Generator, Tensor

from pmh_lightning._batches.labels import Labels, find_labels
from pmh_lightning._batches.nested import tensors_in
from pmh_lightning._engine import (
    DryRun,
    Predictions,
)
from pmh_lightning._storage.formats import require_known_format
from pmh_lightning.callbacks.baselines.base import Step, TrainingBaseline
from pmh_lightning.callbacks.baselines.row_losses import named_loss
from pmh_lightning.errors import PMHError, PMHWarning, require_number

RowLoss = str | Callable[[Tensor, Tensor], Tensor]

_STATE_FORMAT = 1


class _ByEnvironment(TrainingBaseline):
    def __init__(self, environment: Labels, loss: RowLoss, labels: Labels | None, output: str | None) -> None:
        super().__init__(None, None, None)
        self.environment, self.loss, self.labels, self.output = environment, loss, labels, output

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        self._predictions = Predictions(pl_module, self.output)
        self._row_loss = (
            named_loss(self.loss, pl_module, are_logits=self.output is None)
            if isinstance(self.loss, str)
            else self.loss
        )
        self._seen: set[int] = set()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if len(self._seen) == 1 and trainer.world_size == 1:
            message = (
                f"`environment`: every sample was of environment {min(self._seen)}, so there were none to compare. "
                "Train on samples from two environments or more."
            )
            warnings.warn(message, PMHWarning, stacklevel=1)

    @abstractmethod
    def _added(self, loss: Tensor, predictions: Tensor, labels: Tensor, groups: Tensor, trainer: Trainer) -> Tensor:
        """What is added to the task loss, before any weight."""

    def _step(self, step: Step, dry_run: DryRun, generator: Generator) -> Any:
        labels, groups = (
            find_labels(dry_run.batch, self.labels),
            find_labels(dry_run.batch, self.environment, "environment"),
        )
        if labels is None:
            raise PMHError("`labels`: none were found in the batch. Pass their index or name as `labels`.")
        if labels is groups and self.labels is None and len(list(tensors_in(dry_run.batch))) > 2:
            raise PMHError(
                "`labels`: those that were found are the environments. Pass the index or name of the real ones as "
                "`labels`."
            )
        with self._predictions.caught(dry_run) as predictions:
            output = step()

        def added(loss: Tensor) -> Tensor:
            rows = len(predictions())
            if groups is None or groups.is_floating_point() or groups.numel() != rows:
                found = "nothing" if groups is None else f"{groups.dtype} {tuple(groups.shape)}"
                raise PMHError(
                    f"`environment`: it gives {found}, but each of the {rows} samples needs one whole number."
                )
            self._seen.update(groups.unique().tolist())
            return self._added(loss, predictions(), labels, groups.flatten().long(), dry_run.trainer)

        return self._penalised(output, added, getattr(self, "weight", 1.0))

    def _row_losses(self, predictions: Tensor, labels: Tensor) -> Tensor:
        losses = self._row_loss(predictions, labels)
        if losses.shape[:1] != predictions.shape[:1]:
            raise PMHError(
                f"`loss`: it gave shape {tuple(losses.shape)} for {len(predictions)} samples, but it must give a loss "
                "for each. Use `reduction='none'`."
            )
        return losses.reshape(len(losses), -1).mean(dim=1)


class IRM(_ByEnvironment):
    """A callback for invariant risk minimisation, in the form IRMv1 (Arjovsky et al., 2019).

    An environment is a group of samples, such as those of one hospital. The penalty is the mean over environments of (∂
    loss(w · predictions) / ∂w)² at w = 1, which is zero if no environment would gain from rescaled predictions.

    Args:
        environment: The place where a batch holds each sample's environment, as an index, a name or a function of the
            batch.
        loss: The loss of each sample, from the predictions and the labels. Pass a function, the name of one of the
            module's methods, or the name of a loss in ``torch.nn.functional``.
        weight: The factor that the penalty is multiplied by before it joins the loss.
        warmup: The number of optimiser steps without the penalty, which can otherwise keep the model from learning
            anything.
        labels: The place where a batch holds the labels, as an index, a name or a function of the batch. By default
            they are looked for.
        output: The dotted name of the submodule that gives the predictions. By default it is the last one with a weight
            matrix.

    Raises:
        PMHError: If an argument is out of range.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> trainer = Trainer(callbacks=[IRM(environment=2, warmup=100)])  # for batches (x, y, environment)
    """

    _log_name = "irm"

    def __init__(
        self,
        environment: Labels,
        loss: RowLoss = "cross_entropy",
        *,
        weight: float = 1.0,
        warmup: int = 0,
        labels: Labels | None = None,
        output: str | None = None,
    ) -> None:
        super().__init__(environment, loss, labels, output)
        require_number("weight", weight)
        require_number("warmup", warmup)
        self.weight, self.warmup = weight, warmup

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if 0 < trainer.estimated_stepping_batches <= self.warmup and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            raise PMHError(f"`warmup`: {self.warmup} steps cover all of training, so IRM would do nothing. Shorten it.")

    def _step(self, step: Step, dry_run: DryRun, generator: Generator) -> Any:
        return step() if dry_run.trainer.global_step < self.warmup else super()._step(step, dry_run, generator)

    def _added(self, loss: Tensor, predictions: Tensor, labels: Tensor, groups: Tensor, trainer: Trainer) -> Tensor:
        _, index, counts = groups.unique(return_inverse=True, return_counts=True)
        scales = predictions.new_ones(len(counts), requires_grad=True)
        losses = self._row_losses(predictions * scales[index].view(-1, *[1] * (predictions.ndim - 1)), labels)
        return torch.autograd.grad((losses / counts[index]).sum(), scales, create_graph=True)[0].square().mean()


class GroupDRO(_ByEnvironment):
    """A callback for group distributionally robust optimisation (Sagawa et al., 2020).

    An environment is a group of samples, such as those of one hospital. The mean loss over the samples is replaced by a
    weighted one that favours the worst environments. Any further terms of the module's loss are kept.

    Args:
        environment: The place where a batch holds each sample's environment, as an index, a name or a function of the
            batch. The environments are numbered from 0.
        environments: The number of environments.
        loss: The loss of each sample, from the predictions and the labels. Pass a function, the name of one of the
            module's methods, or the name of a loss in ``torch.nn.functional``.
        step_size: The speed at which the weights adapt. Each training step multiplies an environment's share by
            exp(step_size · its loss).
        labels: The place where a batch holds the labels, as an index, a name or a function of the batch. By default
            they are looked for.
        output: The dotted name of the submodule that gives the predictions. By default it is the last one with a weight
            matrix.

    Raises:
        PMHError: If there are fewer than two environments, or if ``step_size`` is not positive.

    Example:
        >>> GroupDRO(environment="hospital", environments=4).shares
        tensor([0.2500, 0.2500, 0.2500, 0.2500])
    """

    _log_name = "group_dro"

    def __init__(
        self,
        environment: Labels,
        environments: int,
        loss: RowLoss = "cross_entropy",
        *,
        step_size: float = 0.01,
        labels: Labels | None = None,
        output: str | None = None,
    ) -> None:
        super().__init__(environment, loss, labels, output)
        if not isinstance(environments, int) or environments < 2:
            raise PMHError(
                f"`environments`: got {environments!r}, but it must be the number of environments, which is 2 or more."
            )
        require_number("step_size", step_size, positive=True)
        self.environments, self.step_size = environments, step_size
        self._log_shares = torch.zeros(environments)

    @property
    def shares(self) -> Tensor:
        """Each environment's present share of the loss, of shape ``(environments,)``."""
        return self._log_shares.softmax(dim=0)

    def state_dict(self) -> dict[str, Any]:
        return {"format": _STATE_FORMAT, "log_shares": self._log_shares}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require_known_format("GroupDRO", state_dict, _STATE_FORMAT)
        self._log_shares = state_dict["log_shares"]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and trainer.global_step == 0:
            self._log_shares = torch.zeros(self.environments)

    def _added(self, loss: Tensor, predictions: Tensor, labels: Tensor, groups: Tensor, trainer: Trainer) -> Tensor:
        if not 0 <= min(self._seen) <= max(self._seen) < self.environments:
            raise PMHError(
                f"`environments`: there are {self.environments}, numbered from 0, but samples have numbers from "
                f"{min(self._seen)} to {max(self._seen)}. Renumber them, or raise `environments`."
            )
        losses = self._row_losses(predictions, labels)
        if self._total is None and loss.detach() < 0.9 * losses.mean():
            raise PMHError(
                f"`loss`: its mean over samples is {losses.mean().item():.3g}, but `training_step` returns "
                f"{loss.item():.3g}, so that mean is not a term of it. Give the loss that the step uses."
            )
        sums = losses.new_zeros(self.environments).index_add(0, groups, losses)
        own = torch.stack([sums.detach(), groups.bincount(minlength=self.environments).to(sums)])
        # Means over ranks, like the gradient, so that the step is that of one process on the joined batch.
        mean_sums, counts = trainer.strategy.reduce(own, reduce_op="mean")
        counts = counts.clamp_min(1 / trainer.world_size)
        # A step that overflowed is skipped by the loss scaler, and must not spoil the shares.
        self._log_shares = self._log_shares.to(sums) + self.step_size * (mean_sums / counts).nan_to_num(0, 0, 0)
        return (self.shares * sums / counts).sum() - losses.mean()
