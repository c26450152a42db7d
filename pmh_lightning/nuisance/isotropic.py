import torch
from torch import Generator, Tensor

from pmh_lightning.errors import require_number
from pmh_lightning.nuisance.base import Nuisance


class Isotropic(Nuisance):
    """δ ~ N(0, σ²I): every direction alike.

    Args:
        sigma: The standard deviation of each coordinate.

    >>> Isotropic(sigma=0.1).sample(torch.zeros(4, 3)).shape
    torch.Size([4, 3])
    """

    def __init__(self, sigma: float) -> None:
        require_number("sigma", sigma)
        self.sigma = float(sigma)

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        return torch.empty(x.shape, dtype=x.dtype, device=x.device).normal_(0, self.sigma, generator=generator)

    def __repr__(self) -> str:
        return f"Isotropic(sigma={self.sigma:g})"
