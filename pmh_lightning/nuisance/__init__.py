"""What moves an input without changing its label. No nuisance stores a dense d×d covariance."""

from pmh_lightning.nuisance.base import Nuisance, Sum
from pmh_lightning.nuisance.isotropic import Isotropic
from pmh_lightning.nuisance.per_position import PerPosition
from pmh_lightning.nuisance.pixels import InPixels
from pmh_lightning.nuisance.placed import AtTokens, ByLayer
from pmh_lightning.nuisance.subspace import Subspace
from pmh_lightning.nuisance.transform import Transform

__all__ = ["AtTokens", "ByLayer", "InPixels", "Isotropic", "Nuisance", "PerPosition", "Subspace", "Sum", "Transform"]
