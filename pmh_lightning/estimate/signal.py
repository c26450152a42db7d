"""The directions that carry the label."""

import torch
from torch import Tensor

from pmh_lightning._batches.reading import Rows
from pmh_lightning.errors import PMHError
from pmh_lightning.estimate.rows import FeatureFunction, read, require_same_shape
from pmh_lightning.estimate.sketch import MOST_CHOSEN_RANK, SecondMoment
from pmh_lightning.estimate.spectrum import ROUNDING
from pmh_lightning.nuisance import Subspace

MOST_ROWS = 4096
MOST_NUMBERS = 2**26
_RIDGE = 1e-3
#: Whole numbers of a narrower shape are coordinates, such as keypoints or boxes.
_SMALLEST_MAP_SIDE = 8
_MAP_CLASSES = 1024


def signal_subspace(data: Rows, rank: int | None = None, *, features: FeatureFunction | None = None) -> Subspace:
    """Find the directions that carry the label, for the ``signal`` argument of ``PMHCallback``.

    They span the differences between the class means or, for real targets, the weights of a ridge regression.

    Args:
        data: The labelled samples, as a pair ``(x, y)`` of tensors, or a Dataset or DataLoader that gives both. Up to
            4,096 are used, drawn from all over the data.
        rank: The largest number of directions to keep. By default it is 64.
        features: A function of a batch's inputs, such as a ``LayerOutput``. If it is given, its results are used in
            place of the inputs.

    Returns:
        A subspace whose ``basis`` has shape ``(rank, *input shape)``.

    Raises:
        PMHError: If the samples have no finite labels, or if the labels or the inputs do not vary.

    Example:
        >>> x = torch.tensor([[0.0, -1.0], [0.0, 1.0], [5.0, -1.0], [5.0, 1.0]])
        >>> signal_subspace((x, torch.tensor([0, 0, 1, 1]))).basis.abs()
        tensor([[1., 0.]])
    """
    if (signal := signal_of(*labelled_sample("data", data, features), rank)) is None:
        raise PMHError(
            "`data`: its labels or its inputs do not vary, so no direction carries the label. Give other samples."
        )
    return signal


def signal_of(inputs: Tensor, targets: Tensor, rank: int | None = None) -> Subspace | None:
    x = inputs.flatten(1) - inputs.flatten(1).mean(dim=0)
    if are_classes(targets):
        _, index, counts = targets.flatten().unique(return_inverse=True, return_counts=True)
        sums = x.new_zeros(len(counts), x.shape[1]).index_add_(0, index, x)
        directions = sums / (counts[:, None] * len(x)).sqrt() if len(counts) > 1 else x[:0]
    else:
        directions = linear_predictor(inputs, targets).flatten(1)
    top = SecondMoment.of(directions).leading(rank or MOST_CHOSEN_RANK)
    kept = top.weights > ROUNDING * top.weights[:1]
    if not kept.any():
        return None
    return Subspace(top.rows[kept].unflatten(1, inputs.shape[1:]).to(inputs.dtype), top.weights[kept].sqrt())


def are_classes(targets: Tensor) -> bool:
    return not targets.is_floating_point() and targets[0].numel() == 1


def are_class_maps(targets: Tensor) -> bool:
    return not targets.is_floating_point() and targets.ndim >= 3 and min(targets.shape[-2:]) >= _SMALLEST_MAP_SIDE


def as_row_targets(targets: Tensor) -> Tensor:
    """A map of classes, as in segmentation, becomes each class's share of it: its numbers are names, not amounts."""
    if not are_class_maps(targets):
        return targets
    classes = targets.flatten(1).long() % _MAP_CLASSES  # which gives a negative ignore index a place too
    return torch.stack([row.bincount(minlength=_MAP_CLASSES) for row in classes]) / classes.shape[1]


def linear_predictor(inputs: Tensor, targets: Tensor) -> Tensor:
    """Ridge weights ``(outputs, *sample shape)``, of one-hot classes or of real targets' top 64 components."""
    x = inputs.flatten(1) - inputs.flatten(1).mean(dim=0)
    if are_classes(targets):
        targets = torch.nn.functional.one_hot(targets.flatten().unique(return_inverse=True)[1])
    y = targets.reshape(len(x), -1).to(x.dtype)
    y = y - y.mean(dim=0)
    if not (x.any() and y.any()):
        return torch.zeros_like(inputs[:1])
    if y.shape[1] > MOST_CHOSEN_RANK:
        y = y @ SecondMoment.of(y).leading(MOST_CHOSEN_RANK).rows.T.to(y)
    # Solved in the smaller of the two spaces, samples or coordinates.
    wide = x.shape[1] > len(x)
    gram = (x @ x.T if wide else x.T @ x).double()
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
    solved = torch.linalg.solve(gram, (y if wide else x.T @ y).double()).to(x)
    return (x.T @ solved if wide else solved).T.unflatten(1, inputs.shape[1:])


def labelled_sample(name: str, data: Rows, features: FeatureFunction | None) -> tuple[Tensor, Tensor]:
    """A uniform sample of bounded size, since the first samples of sorted data would all be of one class."""
    generator = torch.Generator().manual_seed(0)
    kept: list[tuple[float, Tensor, Tensor]] = []
    for batch in read(name, data, features):
        if (labels := batch.labels()) is None or not labels.isfinite().all():
            raise PMHError(f"`{name}`: each sample needs a finite label. Give a pair (x, y), or batches that hold y.")
        if kept:
            require_same_shape(name, kept[0][1].shape, batch)
        most = max(min(MOST_ROWS, MOST_NUMBERS // batch.values[0].numel()), 2)
        keys = torch.rand(len(labels), generator=generator).tolist()
        kept += [(key, x.clone(), y) for key, x, y in zip(keys, batch.values, as_row_targets(labels), strict=True)]
        kept = sorted(kept, key=lambda row: row[0])[:most]
    return torch.stack([x for _, x, _ in kept]), torch.stack([y for _, _, y in kept])
