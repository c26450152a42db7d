"""The Matching Principle for a linear map, which has a closed form."""

import torch
from sklearn.covariance import ledoit_wolf

from pmh_lightning.adapters.adapter import Adapter
from pmh_lightning.adapters.features import Features
from pmh_lightning.estimate import from_rewrites

#: A share of the mean variance, which keeps the system solvable where the estimate shrinks nothing.
_RIDGE = 1e-6


def linear_adapter(features: Features, weight: float, rank: int | None) -> Adapter:
    """Minimises E‖Az + b − z‖² + weight · Tr(AΣAᵀ), where Σ is the second moment of F(t(x)) − F(x).

    With C the covariance of the clean features z, the minimum is at A = C(C + weight · Σ)⁻¹ and b = (I − A) E z. C is
    Ledoit and Wolf's estimate: the plain one lets A grow without limit where a few samples happen not to vary.
    """
    clean = features.clean.double()
    mean, width = clean.mean(dim=0), clean.shape[1]
    covariance = torch.from_numpy(ledoit_wolf(clean.numpy())[0])
    covariance += _RIDGE * covariance.diagonal().mean() * torch.eye(width)
    if rank is None:
        factors = (draw.double() - clean for draw in features.augmented)
        drift = sum(factor.T @ factor for factor in factors) / (len(features.augmented) * len(clean))
    else:
        subspace = from_rewrites(features.clean, list(features.augmented), rank)
        factor = (subspace.sigma[:, None] * subspace.basis).double()
        drift = factor.T @ factor
    matrix = torch.linalg.solve(covariance + weight * drift, covariance).T
    adapter = Adapter(width)
    adapter.load_state_dict({"linear.weight": matrix, "linear.bias": mean - matrix @ mean})
    return adapter
