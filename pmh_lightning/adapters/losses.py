"""What an adapter minimises.

``clean`` is F(x), of shape ``(batch, width)``. ``adapted`` is E(F(t(x))), of shape ``(views, batch, width out)``, for
the identity and for each augmentation t.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from pmh_lightning.adapters import sliced


def markov_wasserstein(clean: Tensor, adapted: Tensor) -> Tensor:
    """The mean of ‖E(F(t(x))) − F(x)‖²: the squared 2-Wasserstein distance from a sample's views to one point."""
    return (adapted - clean).square().sum(dim=-1).mean()


def wasserstein_correlation(clean: Tensor, adapted: Tensor, projections: int, seed: int) -> Tensor:
    """Minus the sliced Wasserstein correlation between F(x) and E(F(t(x)))."""
    return -sliced.wasserstein_correlation(clean.repeat(len(adapted), 1), adapted.flatten(0, 1), projections, seed)


def simclr(adapted: Tensor, temperature: float) -> Tensor:
    """NT-Xent, averaged over every ordered pair of a sample's views."""
    views, rows = adapted.shape[:2]
    unit = F.normalize(adapted.flatten(0, 1), dim=1)
    itself = torch.eye(len(unit), dtype=torch.bool, device=unit.device)
    log_shares = (unit @ unit.T / temperature).masked_fill(itself, -torch.inf).log_softmax(dim=1).masked_fill(itself, 0)
    of_one_row = log_shares.view(views, rows, views, rows).diagonal(dim1=1, dim2=3)
    return -of_one_row.sum() / (rows * views * (views - 1))


def hsic(clean: Tensor, adapted: Tensor) -> Tensor:
    """Minus Tr(KHLH) / (n − 1)² between F(x) and E(F(t(x))), with Gaussian kernels K and L."""
    of_clean = _gaussian_kernel(clean)
    centred = of_clean - of_clean.mean(dim=0) - of_clean.mean(dim=1, keepdim=True) + of_clean.mean()
    of_adapted = _gaussian_kernel(adapted.flatten(0, 1))
    return -(centred.repeat(len(adapted), len(adapted)) * of_adapted).sum() / (len(of_adapted) - 1) ** 2


def _gaussian_kernel(x: Tensor) -> Tensor:
    """exp(−d² / mean d²), so that the features' scale does not matter."""
    lengths = x.square().sum(dim=1)
    squared = lengths + lengths[:, None] - 2 * x @ x.T
    return torch.exp(-squared / squared.mean().clamp_min(torch.finfo(x.dtype).tiny))
