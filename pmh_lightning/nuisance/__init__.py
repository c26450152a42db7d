"""What moves an input without changing its label. No nuisance stores a dense d×d covariance."""

from pmh_lightning.nuisance.base import Nuisance
from pmh_lightning.nuisance.isotropic import Isotropic
from pmh_lightning.nuisance.pixels import InPixels
from pmh_lightning.nuisance.subspace import Subspace
from pmh_lightning.nuisance.transform import Transform

__all__ = ["InPixels", "Isotropic", "Nuisance", "Subspace", "Transform"]
