import torch
from torch import Generator, Tensor

from pmh_lightning.errors import require_number
from pmh_lightning.nuisance.base import Nuisance

#: Isotropic noise on more numbers than this would need too large a covariance factor.
MOST_COORDINATES = 256


class Isotropic(Nuisance):
    """Gaussian noise that is equally strong in every direction: δ ~ N(0, σ²I).

    Args:
        sigma: The standard deviation of each coordinate, in the units of the tensor that δ is added to.

    Raises:
        PMHError: If ``sigma`` is negative or not finite.

    Example:
        >>> Isotropic(sigma=0.1).sample(torch.zeros(4, 3)).shape
        torch.Size([4, 3])
    """

    _stored_arguments = ("sigma",)
    _is_centred_gaussian = True

    def __init__(self, sigma: float) -> None:
        require_number("sigma", sigma)
        self.sigma = float(sigma)

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        return torch.empty(x.shape, dtype=x.dtype, device=x.device).normal_(0, self.sigma, generator=generator)

    def _covariance_factor(self, x: Tensor) -> Tensor | None:
        shape = x.shape[1:]
        if shape.numel() > MOST_COORDINATES:
            return None
        return self.sigma * torch.eye(shape.numel(), device=x.device).view(-1, *shape)

    def __repr__(self) -> str:
        return f"Isotropic(sigma={self.sigma:g})"
