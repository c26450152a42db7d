"""How tightly classes sit, against how far apart they are."""

import torch
from torch import Tensor

from pmh_lightning.errors import PMHError
from pmh_lightning.penalty import as_rows

_ROWS_AT_ONCE = 1024


def layout_tdi(features: Tensor, labels: Tensor, normalize: bool = False) -> Tensor:
    """Compute how tightly the classes cluster: the mean distance within a class over that between class centroids.

    Every pair of samples counts once, with no subsampling. A lower value means better separated classes.

    Args:
        features: The features, of shape ``(batch, ...)``.
        labels: The integer class of each sample, of shape ``(batch,)``.
        normalize: Whether each sample's features are scaled to unit length first. The distance within a class is then
            its root mean square distance, and all classes count equally.

    Returns:
        A scalar tensor. It is NaN unless there are two classes or more, and one of them has two samples.

    Raises:
        PMHError: If ``labels`` does not hold one integer for each sample.

    Example:
        >>> layout_tdi(torch.tensor([[0.0], [1.0], [4.0], [5.0]]), torch.tensor([0, 0, 1, 1]))
        tensor(0.2500)
    """
    return _layout_compute(*_layout_update(features, labels), normalize)


def _layout_update(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    if labels.is_floating_point() or labels.numel() != len(features):
        raise PMHError(
            f"`labels`: got {labels.dtype} of shape {tuple(labels.shape)}, but the features need one integer class "
            f"for each of their {len(features)} samples."
        )
    return as_rows(features), labels.flatten()


def _layout_compute(features: Tensor, labels: Tensor, normalize: bool) -> Tensor:
    features = as_rows(features, normalize)
    # Centring keeps cdist's matrix-product form accurate for features far from the origin.
    features = features - features.mean(dim=0)
    classes = [features[labels == label] for label in labels.unique()]
    if len(classes) < 2:
        return features.new_full((), torch.nan)
    with torch.autocast(features.device.type, enabled=False):
        within = torch.stack([(_spread if normalize else _distance_sums)(rows) for rows in classes]).sum(dim=0)
        between = _distance_sums(torch.stack([rows.mean(dim=0) for rows in classes]))
    return (within[0] / within[1]) / (between[0] / between[1])


def _spread(rows: Tensor) -> Tensor:
    """The root mean square distance between two samples, and 1; or zeros, if there is one sample."""
    if len(rows) < 2:
        return rows.new_zeros(2)
    return torch.stack([(2 * rows.var(dim=0).sum()).sqrt(), rows.new_ones(())])


def _distance_sums(rows: Tensor) -> Tensor:
    """The sum of distances over all pairs of samples, and the number of pairs."""
    rows = rows - rows.mean(dim=0)
    total = rows.new_zeros(())
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        total = total + torch.cdist(rows[start : start + _ROWS_AT_ONCE], rows[start:]).triu(1).sum()
    return torch.stack([total, rows.new_full((), len(rows) * (len(rows) - 1) / 2)])
