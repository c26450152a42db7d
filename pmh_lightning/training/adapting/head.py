"""What a model's outputs are, as the gradient of its own loss shows, and the losses that need no labels."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

#: Jin et al.'s. It keeps samples that are sure already from dropping out of the loss.
_TEMPERATURE = 2.5
#: Relative, and wide enough for half precision.
_TOLERANCE = 0.03
#: Of a softmax's pull towards classes, the share that goes to one class. It is over a half even under mixup.
_LEAST_SHARE_OF_ONE_CLASS = 0.4


@dataclass(frozen=True)
class Head:
    """``classes`` is None unless the outputs are logits. ``scale`` is the task's loss over a mean cross-entropy."""

    classes: int | None = None
    #: Whether there is a class for each pixel or time step, and not one for each sample.
    is_dense: bool = False
    scale: float = 1.0

    @staticmethod
    def of(outputs: Tensor, gradient: Tensor) -> "Head":
        """``gradient`` is that of the loss times the batch's size, as ``Predictions.probed`` gives it."""
        outputs, gradient = (x.detach().cpu().double() for x in (outputs, gradient))
        if outputs.ndim < 2 or not gradient.isfinite().all() or not gradient.any():
            return Head()
        if outputs.shape[1] == 1:
            # The label is 1 where the loss falls as the logit rises.
            errors = outputs.sigmoid() - (gradient < 0).double()
            is_classifier = all(_is_constant((gradient / errors)[side]) for side in (gradient < 0, gradient > 0))
        else:
            errors = outputs.softmax(dim=1).scatter_add(1, gradient.argmin(1, keepdim=True), -torch.ones_like(outputs))
            pull = (-gradient).relu()
            is_classifier = bool(
                gradient.sum(dim=1).abs().sum() < _TOLERANCE * gradient.abs().sum()  # a softmax ignores an offset
                and pull.amax(dim=1).sum() > _LEAST_SHARE_OF_ONE_CLASS * pull.sum()
            )
        if not is_classifier:
            return Head()
        scale = gradient.abs().sum() / errors.abs().sum().clamp_min(1e-12)
        return Head(max(outputs.shape[1], 2), outputs.ndim > 2, float(scale))


def class_confusion(logits: Tensor) -> Tensor:
    """Minimum class confusion (Jin et al., 2020): how much of each class's mass is shared with other classes.

    With P the probabilities and W the samples' weights, which favour sure ones, the confusion matrix is PᵀWP. Only its
    diagonal and its rows' sums are needed, so it is never formed.
    """
    log_p = F.log_softmax(logits.float() / _TEMPERATURE, dim=1)
    p = log_p.exp()
    weighted = p * (1 + (p * log_p).sum(dim=1, keepdim=True).detach().exp())
    return 1 - ((weighted * p).sum(dim=0) / weighted.sum(dim=0).clamp_min(1e-12)).mean()


def lack_of_information(logits: Tensor, shares: Tensor) -> Tensor:
    """Information maximisation's loss: the answers' mean entropy, plus how far their mean is from these ``shares``."""
    log_p = F.log_softmax(logits.float(), dim=1)
    mean = log_p.exp().mean(dim=0)
    return (mean * (mean.clamp_min(1e-12) / shares.clamp_min(1e-6)).log()).sum() - (log_p.exp() * log_p).sum(1).mean()


def _is_constant(values: Tensor) -> bool:
    return not len(values) or bool(values.max() <= (1 + _TOLERANCE) * values.min())
