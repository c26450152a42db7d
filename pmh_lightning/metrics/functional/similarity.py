"""How alike two sets of features, or two saliency maps, are."""

import torch
from torch import Tensor

from pmh_lightning._core.devices import with_float64
from pmh_lightning.errors import PMHError
from pmh_lightning.metrics.functional.jacobian import EncoderFunction, _Linearised
from pmh_lightning.metrics.functional.movement import _mean_ratio, _paired_rows
from pmh_lightning.penalty import as_rows


def linear_cka(clean: Tensor, perturbed: Tensor) -> Tensor:
    """Linear centred kernel alignment (Kornblith et al., 2019): 1 if the two differ by a rotation, scale and offset.

    They hold the same rows, and may differ in width.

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
    """The mean cosine between the saliency maps of x and x + δ: |∂output / ∂input|, for x's highest output.

    >>> x = torch.tensor([[1.0, 0.0]])
    >>> saliency_stability(lambda x: x.prod(dim=1, keepdim=True), x, x.flip(1) - x)
    tensor(0.)
    """
    return _mean_ratio(_saliency_update(model, x, delta))


def _cka_rows(clean: Tensor, perturbed: Tensor) -> tuple[Tensor, Tensor]:
    """In double precision, since features far from the origin would lose their variance to rounding."""
    if len(clean) != len(perturbed):
        raise PMHError(f"clean has {len(clean)} rows and perturbed {len(perturbed)}. Give both the same rows.")
    device = with_float64(clean.device)
    return as_rows(clean).to(device).double(), as_rows(perturbed).to(device).double()


def _alignment(first: Tensor, across: Tensor, second: Tensor) -> Tensor:
    return (across.square().sum() / (first.norm() * second.norm())).float()


def _saliency_update(model: EncoderFunction, x: Tensor, delta: Tensor) -> Tensor:
    """``(1, 2)``: the sum of cosines and the number of rows."""
    with _Linearised(model, x).ready() as clean:
        chosen = torch.zeros_like(clean.features).scatter_(1, clean.features.argmax(dim=1, keepdim=True), 1)
        first = clean.pulled_back(chosen).abs()
    with _Linearised(model, x + delta).ready() as perturbed:
        second = perturbed.pulled_back(chosen).abs()
    ((a, b),) = _paired_rows(first, second, normalize=True)
    return torch.stack([(a * b).sum(), a.new_full((), len(a))])[None]
