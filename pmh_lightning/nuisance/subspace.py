import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Generator, Tensor

from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance.base import Nuisance
from pmh_lightning.nuisance.files import Storable


@dataclass(frozen=True)
class Evidence(Storable):
    """What an estimator learned about its data besides the subspace. ``preflight`` judges an estimate by it.

    Attributes:
        eigenvalues: The largest eigenvalues of the differences' second moment, including some beyond the rank that was
            kept.
        samples: The number of independent samples behind the estimate.
        stability: How well the estimates from two halves of the samples agree, from 0 (chance) to 1.
        coverage: The share of one half's energy that lies in the other half's estimate, or None if there were too few
            samples.
        relabelled: The share of pairs whose two labels differ, or None unless both sides had classes.

    Example:
        >>> from pmh_lightning.estimate import from_pairs
        >>> from_pairs(torch.zeros(8, 3), torch.ones(8, 3)).evidence.samples
        8
    """

    _stored_arguments = ("eigenvalues", "samples", "stability", "coverage", "relabelled")

    eigenvalues: list[float]
    samples: int
    stability: float | None
    coverage: float | None
    relabelled: float | None = None


class Subspace(Nuisance):
    """Gaussian noise along a few directions: δ = Σᵢ σᵢ zᵢ basis[i], with z ~ N(0, I).

    Most estimators in ``pmh_lightning.estimate`` return one. Its memory and time grow with the rank times the size of a
    sample.

    Args:
        basis: The directions, of shape ``(rank, *input shape)`` or flattened to ``(rank, d)``. They are used as given,
            and need not be orthonormal.
        sigma: The standard deviation along the directions, as one number or one for each.
        eigengap: The last eigenvalue that was kept over the first one that was dropped. Estimators set it.
        evidence: What ``preflight`` needs to judge an estimate. Estimators set it.

    Raises:
        PMHError: If ``basis`` is empty or not finite, or if ``sigma`` is negative or does not fit the rank.

    Example:
        >>> delta = Subspace(torch.tensor([[1.0, 0.0, 0.0]]), sigma=2.0).sample(torch.zeros(5, 3))
        >>> (delta != 0).any(dim=0)
        tensor([ True, False, False])
    """

    _stored_arguments = ("basis", "sigma", "eigengap", "evidence")
    _is_centred_gaussian = True

    def __init__(
        self,
        basis: Tensor,
        sigma: float | Sequence[float] | Tensor,
        *,
        eigengap: float | None = None,
        evidence: Evidence | None = None,
    ) -> None:
        self._basis = _checked_basis(basis)
        self._sigma = _checked_sigma(sigma, self._basis)
        self.eigengap, self.evidence = eigengap, evidence
        self._on_device: dict[tuple[torch.device, torch.dtype], tuple[Tensor, Tensor]] = {}

    @property
    def basis(self) -> Tensor:
        """The directions, of shape ``(rank, *input shape)`` or ``(rank, d)``."""
        return self._basis

    @property
    def sigma(self) -> Tensor:
        """The standard deviation along each direction, of shape ``(rank,)``."""
        return self._sigma

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        self.check(x)
        if (key := (x.device, x.dtype)) not in self._on_device:
            with torch.inference_mode(False):  # a copy made in validation is used again in training
                self._on_device = {key: (self.basis.flatten(1).to(x), self.sigma.to(x))}
        basis, sigma = self._on_device[key]
        z = torch.randn(len(x), len(basis), generator=generator, dtype=x.dtype, device=x.device)
        with torch.autocast(x.device.type, enabled=False):
            return ((z * sigma) @ basis).view(x.shape)

    def check(self, x: Tensor) -> None:
        own, given = tuple(self.basis.shape[1:]), tuple(x.shape[1:])
        one_is_flat = 1 in (len(own), len(given))
        if own != given and not (one_is_flat and math.prod(own) == math.prod(given)):
            valid = dict.fromkeys([(len(self.basis), *given), (len(self.basis), math.prod(given))])
            raise PMHError(
                f"`basis`: its shape is {tuple(self.basis.shape)}, but the samples that it must perturb have shape "
                f"{given}. Valid shapes: {' or '.join(map(str, valid))}. For a basis of one token or pixel, use "
                "`PerPosition`."
            )

    @staticmethod
    def load(path: str | Path) -> "Subspace":
        """Read a subspace from a file that ``save`` wrote.

        Args:
            path: The file to read.

        Returns:
            The subspace, with its eigengap and evidence if it had them.

        Raises:
            PMHError: If the file cannot be read, or holds another kind of nuisance.
        """
        if not isinstance(nuisance := Nuisance.load(path), Subspace):
            raise PMHError(f"{path} holds {nuisance!r}, which is not a Subspace. Read it with `Nuisance.load`.")
        return nuisance

    def _covariance_factor(self, x: Tensor) -> Tensor | None:
        self.check(x)
        return (self.basis.flatten(1) * self.sigma[:, None]).view(-1, *x.shape[1:]).to(x.device)

    def __repr__(self) -> str:
        return f"Subspace(rank={len(self.basis)}, shape={tuple(self.basis.shape[1:])}, energy={energy(self):.3g})"


def energy(subspace: Subspace) -> float:
    """E‖δ‖²."""
    return float((subspace.sigma * subspace.basis.flatten(1).norm(dim=1)).square().sum())


def _checked_basis(given: Tensor) -> Tensor:
    basis = torch.as_tensor(given).detach()
    if basis.ndim < 2 or basis.numel() == 0:
        raise PMHError(
            f"`basis`: its shape is {tuple(basis.shape)}. Valid shapes: (rank, d) or (rank, *input shape), with a "
            "rank of 1 or more; for one direction, pass `basis[None]`."
        )
    if not basis.isfinite().all():
        raise PMHError("`basis`: it holds NaN or infinite values. Check the data that it was computed from.")
    return basis.to(torch.promote_types(basis.dtype, torch.float32))


def _checked_sigma(given: float | Sequence[float] | Tensor, basis: Tensor) -> Tensor:
    sigma = torch.as_tensor(given, dtype=basis.dtype, device=basis.device).detach()
    if sigma.ndim > 1 or sigma.numel() not in (1, len(basis)):
        raise PMHError(
            f"`sigma`: its shape is {tuple(sigma.shape)}, but the basis has {len(basis)} directions. Give one number, "
            f"or {len(basis)}."
        )
    if not (sigma.isfinite() & (sigma >= 0)).all():
        raise PMHError(f"`sigma`: got {sigma.tolist()}, but each must be a finite number of 0 or more.")
    return sigma.expand(len(basis)).clone()
