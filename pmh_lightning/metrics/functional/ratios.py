"""Ratios that set one kind of movement against another."""

from itertools import pairwise

import torch
from torch import Tensor

from pmh_lightning.errors import PMHError, require_number
from pmh_lightning.metrics.functional.jacobian import EncoderFunction
from pmh_lightning.metrics.functional.movement import Layers, _mean_ratio, _paired_rows, _tdi_update
from pmh_lightning.penalty import as_rows


def path_length_ratio(encoder: EncoderFunction, x: Tensor, delta: Tensor, segments: int = 8) -> Tensor:
    """Compute how far the features travel as the input goes straight from x to x + δ, relative to the input.

    Args:
        encoder: A function from a batch of inputs to their features.
        x: The inputs, of shape ``(batch, ...)``.
        delta: The change of each input, with the shape of ``x``.
        segments: The number of straight pieces that each path is measured in. The encoder runs ``segments + 1`` times.

    Returns:
        A scalar tensor: the mean of (the length of the features' path / ‖δ‖)² over the samples whose δ is not zero. It
        is 1 for an encoder that keeps distances.

    Raises:
        PMHError: If ``delta`` and ``x`` differ in shape, or if ``segments`` is not positive.

    Example:
        >>> path_length_ratio(lambda x: 2 * x, torch.zeros(3, 2), torch.ones(3, 2))
        tensor(4.)
    """
    return _mean_ratio(_path_length_update(encoder, x, delta, segments))


def nuisance_to_signal(clean: Layers, perturbed: Layers, along_signal: Layers) -> Tensor:
    """Compute how far the features move under a nuisance, relative to a change that carries the label.

    Args:
        clean: The features of the clean inputs, of shape ``(batch, ...)``, or a list with one such tensor for each
            layer.
        perturbed: The features of the same inputs after the perturbation, with the shapes of ``clean``.
        along_signal: The features after a change of equal energy along the directions that carry the label, with the
            shapes of ``clean``.

    Returns:
        A scalar tensor, averaged over the layers: the sum of squared feature changes under the nuisance, over that sum
        along the signal. Below 1, the encoder responds more to the signal.

    Raises:
        PMHError: If the shapes of the features differ.

    Example:
        >>> nuisance_to_signal(torch.zeros(1, 1), torch.ones(1, 1), torch.full((1, 1), 2.0))
        tensor(0.2500)
    """
    return _mean_ratio(_nuisance_to_signal_update(clean, perturbed, along_signal))


def blind_spot_ratio(first: Tensor, second: Tensor, same_meaning: Tensor) -> Tensor:
    """Compute the mean cosine distance within pairs that mean the same, over that within pairs that only look alike.

    Args:
        first: The features of the first input of each pair, of shape ``(batch, ...)``.
        second: The features of the second input of each pair, with the shape of ``first``.
        same_meaning: Booleans of shape ``(batch,)``. True marks a pair that means the same, and False one that only
            looks alike.

    Returns:
        A scalar tensor. At 0 the encoder ignores form, and at 1 it cannot tell form from meaning.

    Raises:
        PMHError: If ``first`` and ``second`` differ in shape, or if ``same_meaning`` does not have one entry for each
            pair.

    Example:
        >>> x, y = torch.eye(2)
        >>> blind_spot_ratio(torch.stack([x, x]), torch.stack([y, -x]), torch.tensor([True, False]))
        tensor(0.5000)
    """
    return _blind_spot_compute(_blind_spot_update(first, second, same_meaning))


def _path_length_update(encoder: EncoderFunction, x: Tensor, delta: Tensor, segments: int) -> Tensor:
    """``(1, 2)``: the sum of squared ratios, and the number of samples whose δ is not zero."""
    require_number("segments", segments, positive=True)
    if delta.shape != x.shape:
        raise PMHError(
            f"`delta`: its shape is {tuple(delta.shape)}, but that of `x` is {tuple(x.shape)}. Give both the same "
            "shape."
        )
    with torch.no_grad():
        points = (as_rows(encoder(x + delta * (step / segments))) for step in range(segments + 1))
        lengths = torch.stack([(b - a).norm(dim=1) for a, b in pairwise(points)]).sum(dim=0)
    moved = as_rows(delta).norm(dim=1)
    return torch.stack([torch.where(moved > 0, lengths / moved, 0).square().sum(), (moved > 0).sum()])[None]


def _nuisance_to_signal_update(clean: Layers, perturbed: Layers, along_signal: Layers) -> Tensor:
    return torch.stack([_tdi_update(clean, moved)[:, 0] for moved in (perturbed, along_signal)], dim=1)


def _blind_spot_update(first: Tensor, second: Tensor, same_meaning: Tensor) -> Tensor:
    """``(2, 2)``: the sum of distances and the number of pairs, for those that mean the same and for the others."""
    ((a, b),) = _paired_rows(first, second, normalize=True)
    if same_meaning.numel() != len(a):
        raise PMHError(f"`same_meaning`: it has {same_meaning.numel()} entries for {len(a)} pairs. Give one for each.")
    # Half the squared distance is 1 − cos, without the cancellation.
    distances, same = (a - b).square().sum(dim=1) / 2, same_meaning.flatten().bool()
    return torch.stack([torch.stack([(distances * kind).sum(), kind.sum()]) for kind in (same, ~same)])


def _blind_spot_compute(sums: Tensor) -> Tensor:
    return _mean_ratio(sums[:1]) / _mean_ratio(sums[-1:])
