"""The control arms' nuisances: the energy E‖δ‖² of the real one, in other directions."""

import math
from typing import Literal, get_args

import torch
from torch import Generator, Tensor

from pmh_lightning.nuisance.base import Nuisance
from pmh_lightning.nuisance.isotropic import Isotropic
from pmh_lightning.nuisance.pixels import InPixels
from pmh_lightning.nuisance.subspace import Subspace, energy
from pmh_lightning.randomness import generator_for

Arm = Literal["erm", "augment", "matched", "isotropic", "wrong", "signal"]
ARMS: tuple[Arm, ...] = get_args(Arm)


def nuisance_for_arm(arm: Arm, nuisance: Nuisance, seed: int, signal: Tensor | None = None) -> Nuisance:
    """What ``arm`` perturbs with. ``signal`` is ``(rank, *input shape)``, in the units of the encoder's input."""
    if isinstance(nuisance, InPixels):
        if signal is not None:
            signal = nuisance.to_pixels(signal) - nuisance.to_pixels(torch.zeros_like(signal))
        inner = nuisance_for_arm(arm, nuisance.nuisance, seed, signal)
        return InPixels(inner, mean=nuisance.mean, std=nuisance.std, clamp=nuisance.clamp)
    if arm == "signal":
        assert signal is not None
        return _along(_orthonormal(signal), nuisance)
    if arm not in ("isotropic", "wrong") or is_isotropic(nuisance):
        return nuisance
    if isinstance(nuisance, Subspace):
        if arm == "isotropic":
            return Isotropic(math.sqrt(energy(nuisance) / nuisance.basis[0].numel()))
        return _randomly_rotated(nuisance, seed)
    return _Redirected(nuisance, Isotropic(1.0)) if arm == "isotropic" else _Scrambled(nuisance, seed)


def is_isotropic(nuisance: Nuisance) -> bool:
    """Whether the arms ``isotropic`` and ``wrong`` would be the same as ``matched``."""
    return is_isotropic(nuisance.nuisance) if isinstance(nuisance, InPixels) else isinstance(nuisance, Isotropic)


def _orthonormal(directions: Tensor) -> Tensor:
    """An orthonormal basis of the rows' span."""
    _, lengths, basis = torch.linalg.svd(directions.flatten(1).cpu().double(), full_matrices=False)
    return basis[lengths > 1e-5 * lengths[0]].unflatten(1, directions.shape[1:]).to(directions.dtype)


def _along(basis: Tensor, nuisance: Nuisance) -> Nuisance:
    if isinstance(nuisance, Isotropic):
        return Subspace(basis, nuisance.sigma * math.sqrt(basis[0].numel() / len(basis)))
    if isinstance(nuisance, Subspace):
        return Subspace(basis, math.sqrt(energy(nuisance) / len(basis)))
    return _Redirected(nuisance, Subspace(basis, 1.0))


def _randomly_rotated(subspace: Subspace, seed: int) -> Subspace:
    """A uniformly random subspace with the same covariance spectrum, even if the given rows are not orthonormal."""
    factor = (subspace.basis.flatten(1) * subspace.sigma[:, None]).cpu()
    spectrum = torch.linalg.svdvals(factor)
    draws = torch.randn(
        factor.shape[1], len(spectrum), generator=generator_for("cpu", seed, "wrong"), dtype=factor.dtype
    )
    return Subspace(torch.linalg.qr(draws).Q.T.unflatten(1, subspace.basis.shape[1:]), spectrum)


class _Redirected(Nuisance):
    """Each row's δ has the length that ``lengths`` draws and the direction that ``directions`` draws."""

    def __init__(self, lengths: Nuisance, directions: Nuisance) -> None:
        self._lengths = lengths
        self._directions = directions

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        length = self._lengths.sample(x, generator).reshape(len(x), -1).norm(dim=1, keepdim=True)
        direction = self._directions.sample(x, generator).reshape(len(x), -1)
        return (direction * (length / direction.norm(dim=1, keepdim=True))).view(x.shape).to(x.dtype)

    def check(self, x: Tensor) -> None:
        self._directions.check(x)


class _Scrambled(Nuisance):
    """δ under one signed permutation of its coordinates, fixed by the seed."""

    def __init__(self, nuisance: Nuisance, seed: int) -> None:
        self._nuisance = nuisance
        self._seed = seed
        self._permutation: tuple[Tensor, Tensor] | None = None

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        delta = self._nuisance.sample(x, generator).reshape(len(x), -1)
        width = delta.shape[1]
        if self._permutation is None or len(self._permutation[0]) != width:
            fixed = generator_for(x.device, self._seed, "wrong")
            order = torch.rand(width, generator=fixed, device=x.device, dtype=torch.float32).argsort()
            self._permutation = order, 2 * torch.randint(2, (width,), generator=fixed, device=x.device) - 1
        order, signs = self._permutation
        return (delta[:, order] * signs).view(x.shape)
