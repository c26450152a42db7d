"""The control arms' nuisances: the energy E‖δ‖² of the real one, in other directions."""

import math
from typing import Literal, get_args

import torch
from torch import Generator, Tensor

from pmh_lightning.nuisance.base import Nuisance, innermost
from pmh_lightning.nuisance.factor import orthonormal
from pmh_lightning.nuisance.isotropic import Isotropic
from pmh_lightning.nuisance.per_position import PerPosition
from pmh_lightning.nuisance.pixels import InPixels
from pmh_lightning.nuisance.subspace import Subspace, energy
from pmh_lightning.randomness import generator_for

Arm = Literal["erm", "augment", "matched", "isotropic", "wrong", "signal"]
ARMS: tuple[Arm, ...] = get_args(Arm)
#: Directions that carry the label, in the units of the place where δ is added.
Signal = Subspace | PerPosition


def nuisance_for_arm(arm: Arm, nuisance: Nuisance, seed: int, signal: Signal | None = None) -> Nuisance:
    """What ``arm`` perturbs one tensor with."""
    if arm == "signal":
        assert signal is not None
        return _along(signal, nuisance)
    if arm not in ("isotropic", "wrong") or is_isotropic(nuisance):
        return nuisance
    inner = nuisance._inner_nuisances()
    if len(inner) == 1 or (inner and _is_gaussian(nuisance)):
        return nuisance._around([nuisance_for_arm(arm, part, seed + index) for index, part in enumerate(inner)])
    if isinstance(nuisance, Subspace):
        if arm == "isotropic":
            return Isotropic(math.sqrt(energy(nuisance) / nuisance.basis[0].numel()))
        return _randomly_rotated(nuisance, seed)
    return _Redirected(nuisance, Isotropic(1.0)) if arm == "isotropic" else _Scrambled(nuisance, seed)


def is_isotropic(nuisance: Nuisance) -> bool:
    """Whether the arms ``isotropic`` and ``wrong`` would be the same as ``matched``."""
    return all(isinstance(part, Isotropic) for part in innermost(nuisance))


def _is_gaussian(nuisance: Nuisance) -> bool:
    """Such parts have no mean, so the energy of their sum is the sum of their energies."""
    return all(part._is_centred_gaussian for part in innermost(nuisance))


def _along(signal: Signal, nuisance: Nuisance) -> Nuisance:
    if len(inner := nuisance._inner_nuisances()) > 1 and _is_gaussian(nuisance):
        return nuisance._around([_along(signal, part) for part in inner])
    if isinstance(signal, PerPosition):
        assert isinstance(signal.nuisance, Subspace)
        if isinstance(nuisance, PerPosition) and nuisance.dim == signal.dim:
            return nuisance._like(_along(signal.nuisance, nuisance.nuisance))
        if isinstance(nuisance, Isotropic):
            return signal._like(_along(signal.nuisance, nuisance))
        return _Redirected(nuisance, signal._like(Subspace(orthonormal(signal.nuisance.basis), 1.0)))
    if isinstance(nuisance, InPixels):
        in_pixels = nuisance._to_pixels(signal.basis) - nuisance._to_pixels(torch.zeros_like(signal.basis))
        return nuisance._like(_along(Subspace(in_pixels, 1.0), nuisance.nuisance))
    basis = orthonormal(signal.basis)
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
    """Each sample's δ has the length that ``lengths`` draws and the direction that ``directions`` draws."""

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
        self._on_device: dict[tuple[torch.device, int], tuple[Tensor, Tensor]] = {}

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        delta = self._nuisance.sample(x, generator).reshape(len(x), -1)
        width = delta.shape[1]
        if (key := (x.device, width)) not in self._on_device:
            fixed = generator_for(x.device, self._seed, "wrong")
            order = torch.rand(width, generator=fixed, device=x.device, dtype=torch.float32).argsort()
            self._on_device = {key: (order, 2 * torch.randint(2, (width,), generator=fixed, device=x.device) - 1)}
        order, signs = self._on_device[key]
        return (delta[:, order] * signs).view(x.shape)
