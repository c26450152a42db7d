"""How tightly classes sit, against how far apart they are."""

import torch
from torch import Tensor

from pmh_lightning.errors import PMHError
from pmh_lightning.penalty import as_rows

_ROWS_AT_ONCE = 1024


def layout_tdi(features: Tensor, labels: Tensor, normalize: bool = False) -> Tensor:
    """The mean distance between two rows of one class / the mean distance between two class centroids.

    Every pair counts once, with no subsampling. NaN unless there are two classes, one of them with two rows. With
    ``normalize``, rows are L2-normalised, and the numerator is the classes' mean root mean square distance.

    >>> layout_tdi(torch.tensor([[0.0], [1.0], [4.0], [5.0]]), torch.tensor([0, 0, 1, 1]))
    tensor(0.2500)
    """
    return _layout_compute(*_layout_update(features, labels), normalize)


def _layout_update(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    if labels.is_floating_point() or labels.numel() != len(features):
        raise PMHError(
            f"labels: got {labels.dtype} of shape {tuple(labels.shape)}, "
            f"but the features need one integer class for each of their {len(features)} rows."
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
    """The root mean square distance between two rows, and 1; or zeros, if there is one row."""
    if len(rows) < 2:
        return rows.new_zeros(2)
    return torch.stack([(2 * rows.var(dim=0).sum()).sqrt(), rows.new_ones(())])


def _distance_sums(rows: Tensor) -> Tensor:
    """The sum of distances over all pairs of rows, and the number of pairs."""
    rows = rows - rows.mean(dim=0)
    total = rows.new_zeros(())
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        total = total + torch.cdist(rows[start : start + _ROWS_AT_ONCE], rows[start:]).triu(1).sum()
    return torch.stack([total, rows.new_full((), len(rows) * (len(rows) - 1) / 2)])
