"""The directions that carry the label, for the ``signal`` arm."""

import torch
from torch import Tensor

from pmh_lightning.errors import PMHError

_RIDGE = 1e-3


def signal_directions(inputs: Tensor, targets: Tensor) -> Tensor:
    """Rows ``(count, *input shape)`` that span the class means' differences or, for real targets, ridge weights."""
    x = inputs.flatten(1).double()
    x = x - x.mean(dim=0)
    if targets.is_floating_point() or targets[0].numel() > 1:
        y = targets.reshape(len(x), -1).double()
        directions = _ridge_weights(x, y - y.mean(dim=0)) if x.any() else torch.zeros_like(x[:1])
    else:
        classes, index, counts = targets.flatten().unique(return_inverse=True, return_counts=True)
        means = x.new_zeros(len(classes), x.shape[1]).index_add_(0, index, x) / counts[:, None]
        directions = means[1:] - means[0]
    if not directions.any():
        raise PMHError(
            "arm='signal': the labels or inputs of the training rows do not vary, so no direction carries the label. "
            "Pass the directions as signal=, a tensor (rank, *input shape)."
        )
    return directions.unflatten(1, inputs.shape[1:]).to(torch.promote_types(inputs.dtype, torch.float32))


def _ridge_weights(x: Tensor, y: Tensor) -> Tensor:
    """Solved in the smaller of the two spaces, rows or coordinates."""
    wide = x.shape[1] > len(x)
    gram = x @ x.T if wide else x.T @ x
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
    return (x.T @ torch.linalg.solve(gram, y) if wide else torch.linalg.solve(gram, x.T @ y)).T
