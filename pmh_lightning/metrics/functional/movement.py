"""How far features move between a clean and a perturbed input."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pmh_lightning.errors import PMHError
from pmh_lightning.penalty import as_rows

Layers = Tensor | Sequence[Tensor]


def tdi(clean: Layers, perturbed: Layers) -> Tensor:
    """Compute the Trajectory Deviation Index: how far features move under a perturbation, relative to their size.

    It is the sum of squared feature changes over the sum of squared features, Σ‖Δφ‖² / Σ‖φ‖².

    Args:
        clean: The features of the clean inputs, of shape ``(batch, ...)``, or a list with one such tensor for each
            layer.
        perturbed: The features of the same inputs after the perturbation, with the shapes of ``clean``.

    Returns:
        A scalar tensor, averaged over the layers. 0 means that the features hold still.

    Raises:
        PMHError: If the shapes of the features differ.

    Example:
        >>> tdi(torch.tensor([[2.0, 0.0]]), torch.tensor([[2.0, 1.0]]))
        tensor(0.2500)
    """
    return _mean_ratio(_tdi_update(clean, perturbed))


def drift(clean: Layers, perturbed: Layers) -> Tensor:
    """Compute the mean distance between clean and perturbed features, after scaling each sample's to unit length.

    Args:
        clean: The features of the clean inputs, of shape ``(batch, ...)``, or a list with one such tensor for each
            layer.
        perturbed: The features of the same inputs after the perturbation, with the shapes of ``clean``.

    Returns:
        A scalar tensor, averaged over the layers. It runs from 0, where the features hold still, to 2.

    Raises:
        PMHError: If the shapes of the features differ.

    Example:
        >>> drift(torch.tensor([[1.0, 0.0]]), torch.tensor([[-5.0, 0.0]]))
        tensor(2.)
    """
    return _mean_ratio(_drift_update(clean, perturbed))


def _tdi_update(clean: Layers, perturbed: Layers) -> Tensor:
    """``(layers, 2)``: Σ‖Δφ‖² and Σ‖φ‖²."""
    pairs = _paired_rows(clean, perturbed, normalize=False)
    return torch.stack([torch.stack([(b - a).square().sum(), a.square().sum()]) for a, b in pairs])


def _drift_update(clean: Layers, perturbed: Layers) -> Tensor:
    """``(layers, 2)``: the sum of distances and the number of samples."""
    pairs = _paired_rows(clean, perturbed, normalize=True)
    return torch.stack([torch.stack([(b - a).norm(dim=1).sum(), a.new_full((), len(a))]) for a, b in pairs])


def _mean_ratio(sums: Tensor) -> Tensor:
    return (sums[:, 0] / sums[:, 1]).mean()


def _paired_rows(clean: Layers, perturbed: Layers, normalize: bool) -> list[tuple[Tensor, Tensor]]:
    sides = [[side] if isinstance(side, Tensor) else list(side) for side in (clean, perturbed)]
    shapes = [[tuple(layer.shape) for layer in side] for side in sides]
    if shapes[0] != shapes[1] or not shapes[0] or () in shapes[0]:
        raise PMHError(
            f"`clean` has the shapes {shapes[0]} and `perturbed` has {shapes[1]}. Give both the same layers, each as "
            "a tensor of shape (batch, ...)."
        )
    return [(as_rows(a, normalize), as_rows(b, normalize)) for a, b in zip(*sides, strict=True)]
