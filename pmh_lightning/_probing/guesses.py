"""The classes that the model in training would give to samples without labels."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from pmh_lightning._engine import DryRun, Edit, Predictions
from pmh_lightning.errors import PMHError


def class_logits(predictions: Predictions, dry_run: DryRun, batch: Any, edits: Iterable[Edit] = ()) -> Tensor:
    """Of shape ``(batch, classes)``, with gradient. The step ends at its head, so the batch's labels are never read."""
    predictions.name_in(dry_run)  # on a training batch, which the step can take to its end
    on_batch = copy.copy(dry_run)
    on_batch.batch = batch
    return as_class_logits(predictions.from_dry_run(on_batch, edits))


def as_class_logits(logits: Tensor) -> Tensor:
    """A single logit is that of the second of two classes."""
    if logits.ndim != 2:
        raise PMHError(
            f"Guessing classes needs logits of shape (batch, classes), but the head gives {tuple(logits.shape)}. Use "
            "a method that needs no classes."
        )
    return F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
