"""How alike two sets of features, or two saliency maps, are."""

import torch
from torch import Tensor

from pmh_lightning.errors import PMHError
from pmh_lightning.metrics.functional.jacobian import EncoderFunction, _Linearised
from pmh_lightning.metrics.functional.movement import _mean_ratio, _paired_rows
from pmh_lightning.metrics.functional.precision import with_float64
from pmh_lightning.penalty import as_rows


def linear_cka(clean: Tensor, perturbed: Tensor) -> Tensor:
    """Compute the linear centred kernel alignment (Kornblith et al., 2019), a similarity of two sets of features.

    Args:
        clean: The first set of features, of shape ``(batch, ...)``.
        perturbed: The second set of features of the same samples. Its width may differ from that of ``clean``.

    Returns:
        A scalar tensor from 0 to 1. It is 1 if the two sets differ only by a rotation, a scale and an offset.

    Raises:
        PMHError: If the two sets differ in their number of samples.

    Example:
        >>> x = torch.tensor([[0.0, 1.0], [2.0, 0.0], [1.0, 3.0]])
        >>> linear_cka(x, 5 - 2 * x.flip(1))
        tensor(1.)
    """
    a, b = (rows - rows.mean(dim=0) for rows in _cka_rows(clean, perturbed))
    if max(a.shape[1], b.shape[1]) <= len(a):
        return _alignment(a.T @ a, a.T @ b, b.T @ b).to(clean.device)
    first, second = a @ a.T, b @ b.T
    return ((first * second).sum() / (first.norm() * second.norm())).float().to(clean.device)


def saliency_stability(model: EncoderFunction, x: Tensor, delta: Tensor) -> Tensor:
    """Compute how alike a model's saliency maps are at ``x`` and at ``x + delta``.

    A saliency map is |∂output / ∂input|. Both maps are taken for the output that is highest at ``x``.

    Args:
        model: A function from a batch of inputs to outputs of shape ``(batch, classes)``.
        x: The floating-point inputs, of shape ``(batch, ...)``.
        delta: The change of each input, with the shape of ``x``.

    Returns:
        A scalar tensor from 0 to 1, which is the mean cosine between the two maps.

    Raises:
        PMHError: If ``x`` is not a batch of floating-point inputs, or if the outputs have no gradient.

    Example:
        >>> x = torch.tensor([[1.0, 0.0]])
        >>> saliency_stability(lambda x: x.prod(dim=1, keepdim=True), x, x.flip(1) - x)
        tensor(0.)
    """
    return _mean_ratio(_saliency_update(model, x, delta))


def _cka_rows(clean: Tensor, perturbed: Tensor) -> tuple[Tensor, Tensor]:
    """In double precision, since features far from the origin would lose their variance to rounding."""
    if len(clean) != len(perturbed):
        raise PMHError(
            f"`clean` has {len(clean)} samples and `perturbed` has {len(perturbed)}. Give both the same samples."
        )
    device = with_float64(clean.device)
    return as_rows(clean).to(device).double(), as_rows(perturbed).to(device).double()


def _alignment(first: Tensor, across: Tensor, second: Tensor) -> Tensor:
    return (across.square().sum() / (first.norm() * second.norm())).float()


def _saliency_update(model: EncoderFunction, x: Tensor, delta: Tensor) -> Tensor:
    """``(1, 2)``: the sum of cosines and the number of samples."""
    with _Linearised(model, x).ready() as clean:
        chosen = torch.zeros_like(clean.features).scatter_(1, clean.features.argmax(dim=1, keepdim=True), 1)
        first = clean.pulled_back(chosen).abs()
    with _Linearised(model, x + delta).ready() as perturbed:
        second = perturbed.pulled_back(chosen).abs()
    ((a, b),) = _paired_rows(first, second, normalize=True)
    return torch.stack([(a * b).sum(), a.new_full((), len(a))])[None]
