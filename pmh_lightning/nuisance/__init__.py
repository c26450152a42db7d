"""Nuisances, which are random changes of an input that keep its label. None stores a dense d×d covariance."""

from pmh_lightning.nuisance.base import Nuisance, Sum
from pmh_lightning.nuisance.generic import Generic, ImageMixture, ScaledNoise
from pmh_lightning.nuisance.images import JPEG, Blur, Lighting, Noise, Occlusion
from pmh_lightning.nuisance.isotropic import Isotropic
from pmh_lightning.nuisance.per_position import PerPosition
from pmh_lightning.nuisance.pixels import InPixels
from pmh_lightning.nuisance.placed import AtTokens, ByLayer
from pmh_lightning.nuisance.second_view import SecondView
from pmh_lightning.nuisance.subspace import Evidence, Subspace
from pmh_lightning.nuisance.transform import Transform

__all__ = [
    "JPEG",
    "AtTokens",
    "Blur",
    "ByLayer",
    "Evidence",
    "Generic",
    "ImageMixture",
    "InPixels",
    "Isotropic",
    "Lighting",
    "Noise",
    "Nuisance",
    "Occlusion",
    "PerPosition",
    "ScaledNoise",
    "SecondView",
    "Subspace",
    "Sum",
    "Transform",
]
