"""Each sample's loss, from the name that the user gave."""

from collections.abc import Callable

from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn import functional as F

from pmh_lightning.errors import PMHError, choices_hint


def named_loss(name: str, module: LightningModule, *, are_logits: bool) -> Callable[[Tensor, Tensor], Tensor]:
    if callable(own := getattr(module, name, None)):
        return own
    losses = [key for key in dir(F) if key.endswith("_loss") or "cross_entropy" in key]
    if name not in losses:
        raise PMHError(f"`loss`: {name!r} is no function of the module or of torch. {choices_hint(name, losses)}")
    # The step's own log_softmax or sigmoid comes after the last weight matrix. A second log_softmax changes nothing.
    if name == "nll_loss":
        name = "cross_entropy"
    elif name == "binary_cross_entropy" and are_logits:
        name = "binary_cross_entropy_with_logits"

    def row_loss(predictions: Tensor, labels: Tensor) -> Tensor:
        if name == "cross_entropy":
            _require_classes(predictions, labels)
        elif labels.numel() == predictions.numel():
            labels = labels.to(predictions.dtype).view_as(predictions)  # (batch,) against (batch, 1) would broadcast
        return getattr(F, name)(predictions, labels, reduction="none")

    return row_loss


def _require_classes(predictions: Tensor, labels: Tensor) -> None:
    """torch would take a regression's targets for probabilities."""
    if (
        predictions.ndim < 2
        or predictions.shape[1] < 2
        or (
            labels.is_floating_point()
            and (
                labels.shape != predictions.shape or (labels < 0).any() or ((labels.sum(dim=1) - 1).abs() > 0.05).any()
            )
        )
    ):
        raise PMHError(
            "`loss`: 'cross_entropy' needs two outputs or more, and classes or their probabilities as labels. Name "
            "the loss that the step uses, such as 'mse_loss' or 'binary_cross_entropy_with_logits'."
        )
