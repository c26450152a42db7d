import math
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Generator, Tensor

from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance.base import Nuisance

_KIND = "pmh-lightning subspace"
_FORMAT = 1


class Subspace(Nuisance):
    """δ = Σᵢ σᵢ zᵢ basis[i] with z ~ N(0, I), in O(rank · d) memory and time.

    Args:
        basis: ``(rank, *input shape)`` or ``(rank, d)``. Rows are used as given, and need not be orthonormal.
        sigma: One standard deviation for all rows, or one for each.
        eigengap: Set by estimators: the last eigenvalue kept over the first one dropped.

    >>> delta = Subspace(torch.tensor([[1.0, 0.0, 0.0]]), sigma=2.0).sample(torch.zeros(5, 3))
    >>> (delta != 0).any(dim=0)
    tensor([ True, False, False])
    """

    def __init__(
        self, basis: Tensor, sigma: float | Sequence[float] | Tensor, *, eigengap: float | None = None
    ) -> None:
        self._basis = _checked_basis(basis)
        self._sigma = _checked_sigma(sigma, self._basis)
        self.eigengap = eigengap
        self._placed: tuple[Tensor, Tensor] | None = None

    @property
    def basis(self) -> Tensor:
        return self._basis

    @property
    def sigma(self) -> Tensor:
        """One for each row of the basis."""
        return self._sigma

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        self.check(x)
        if self._placed is None or (self._placed[0].device, self._placed[0].dtype) != (x.device, x.dtype):
            with torch.inference_mode(False):  # a copy made in validation is used again in training
                self._placed = self.basis.flatten(1).to(x), self.sigma.to(x)
        basis, sigma = self._placed
        z = torch.randn(len(x), len(basis), generator=generator, dtype=x.dtype, device=x.device)
        with torch.autocast(x.device.type, enabled=False):
            return ((z * sigma) @ basis).view(x.shape)

    def check(self, x: Tensor) -> None:
        own, given = tuple(self.basis.shape[1:]), tuple(x.shape[1:])
        one_is_flat = 1 in (len(own), len(given))
        if own != given and not (one_is_flat and math.prod(own) == math.prod(given)):
            valid = dict.fromkeys([(len(self.basis), *given), (len(self.basis), math.prod(given))])
            raise PMHError(
                f"basis: its shape is {tuple(self.basis.shape)}, but the rows that it must perturb have shape {given}. "
                f"Valid shapes: {' or '.join(map(str, valid))}."
            )

    def save(self, path: str | Path) -> None:
        """Write a versioned safetensors file."""
        metadata = {"kind": _KIND, "format": str(_FORMAT)}
        if self.eigengap is not None:
            metadata["eigengap"] = repr(float(self.eigengap))
        path = Path(path).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file({"basis": self.basis.contiguous(), "sigma": self.sigma.contiguous()}, path, metadata)

    @staticmethod
    def load(path: str | Path) -> "Subspace":
        """Read a file that ``save`` wrote."""
        try:
            with safe_open(Path(path).expanduser(), framework="pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("kind") != _KIND:
                    raise PMHError(f"{path} holds tensors, but no subspace. Give a file that Subspace.save wrote.")
                if int(metadata["format"]) > _FORMAT:
                    raise PMHError(f"{path} has format {metadata['format']}, which needs a newer pmh-lightning.")
                eigengap = float(metadata["eigengap"]) if "eigengap" in metadata else None
                return Subspace(file.get_tensor("basis"), file.get_tensor("sigma"), eigengap=eigengap)
        except (SafetensorError, OSError) as error:
            raise PMHError(f"{path} cannot be read ({error}). Give a file that Subspace.save wrote.") from error

    def __repr__(self) -> str:
        return f"Subspace(rank={len(self.basis)}, shape={tuple(self.basis.shape[1:])}, energy={energy(self):.3g})"


def energy(subspace: Subspace) -> float:
    """E‖δ‖²."""
    return float((subspace.sigma * subspace.basis.flatten(1).norm(dim=1)).square().sum())


def _checked_basis(given: Tensor) -> Tensor:
    basis = torch.as_tensor(given).detach()
    if basis.ndim < 2 or basis.numel() == 0:
        raise PMHError(
            f"basis: its shape is {tuple(basis.shape)}. Valid shapes: (rank, d) or (rank, *input shape), "
            "with a rank of 1 or more; for one direction, pass basis[None]."
        )
    if not basis.isfinite().all():
        raise PMHError("basis: it holds NaN or infinite values. Check the data that it was computed from.")
    return basis.to(torch.promote_types(basis.dtype, torch.float32))


def _checked_sigma(given: float | Sequence[float] | Tensor, basis: Tensor) -> Tensor:
    sigma = torch.as_tensor(given, dtype=basis.dtype, device=basis.device).detach()
    if sigma.ndim > 1 or sigma.numel() not in (1, len(basis)):
        raise PMHError(
            f"sigma: its shape is {tuple(sigma.shape)}, but the basis has {len(basis)} rows. "
            f"Give one number, or {len(basis)}."
        )
    if not (sigma.isfinite() & (sigma >= 0)).all():
        raise PMHError(f"sigma: got {sigma.tolist()}, but each must be a finite number of 0 or more.")
    return sigma.expand(len(basis)).clone()
