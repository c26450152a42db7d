"""The Matching Principle's results in the linear-Gaussian model, with the callback doing the training.

Inputs have covariance I and y = vᵀx. The penalty λ wᵀΣ′w then gives w = (I + λΣ′)⁻¹v, and the drift is wᵀΣw.
"""

import lightning as L
import numpy as np
import pytest
import scipy.optimize
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from pmh_lightning import PMHCallback, estimate
from pmh_lightning.nuisance import Subspace
from pmh_lightning.nuisance.controls import nuisance_for_arm
from tests.support import fit

D = 6
AXES = torch.linalg.qr(torch.randn(D, D, generator=torch.Generator().manual_seed(0), dtype=torch.float64)).Q
EIGENVALUES, COMPONENTS = np.array([4.0, 1.0, 0.25]), np.array([0.3, 1.0, 0.6, 1.5, 0.0, 0.0])
V = torch.tensor(COMPONENTS) @ AXES
NUISANCE = Subspace(AXES[:3], EIGENVALUES**0.5)
X = D**0.5 * torch.cat([torch.eye(D), -torch.eye(D)]).double()  # its covariance is exactly I


class Linear(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.predictor = nn.Linear(D, 1, bias=False, dtype=torch.float64)

    def training_step(self, batch):
        x, y = batch
        return F.mse_loss(self.predictor(x)[:, 0], y)

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), line_search_fn="strong_wolfe", tolerance_change=1e-14, max_iter=40)


def covariance(subspace):
    factor = subspace.basis * subspace.sigma[:, None]
    return factor.T @ factor


def trained(nuisance, weight, arm="matched", penalty="exact", x=X):
    options = {"scheme": "paired", "fraction": 1, "ramp": 0, "normalize": False}
    callback = PMHCallback(nuisance, arm=arm, weight=weight, penalty=penalty, **options)
    data = DataLoader(TensorDataset(x, x @ V), len(x))
    return fit(Linear(), callback, data=data, max_epochs=1, precision="64-true").predictor.weight.detach()[0]


def drift(w):
    return float(w @ covariance(NUISANCE) @ w)


def closed_form_drift(allocation, weight):
    return float(np.sum(EIGENVALUES * COMPONENTS[:3] ** 2 / (1 + weight * np.asarray(allocation)) ** 2))


@pytest.mark.parametrize("allocation", [EIGENVALUES, EIGENVALUES[::-1].copy()], ids=["matched", "misallocated"])
def test_theorem_a_drift_goes_to_zero_with_the_weight_when_the_range_is_covered(allocation):
    found = [drift(trained(Subspace(AXES[:3], allocation**0.5), weight)) for weight in (1, 10, 1000)]
    assert found == pytest.approx([closed_form_drift(allocation, weight) for weight in (1, 10, 1000)], rel=1e-3)
    assert found[-1] < 1e-5 * drift(V)


def test_theorems_b_and_g_a_missed_direction_leaves_a_floor_that_no_weight_removes():
    floor = EIGENVALUES[1] * COMPONENTS[1] ** 2
    found = [drift(trained(Subspace(AXES[[0, 2]], [2.0, 0.5]), weight)) for weight in (1, 100, 10_000)]
    assert found == pytest.approx([closed_form_drift([4, 0, 0.25], weight) for weight in (1, 100, 10_000)], rel=1e-4)
    assert min(found) == pytest.approx(floor, rel=1e-4)


def test_cube_root_allocation_beats_proportional_and_uniform_at_a_fixed_trace():
    roots = (COMPONENTS[:3] ** 2 * EIGENVALUES) ** (1 / 3)
    expected = {"cube_root": roots / roots.sum() * 5.25, "proportional": EIGENVALUES, "uniform": [1.75] * 3}
    found = {}
    for name, allocation in expected.items():
        nuisance = estimate.allocate(NUISANCE, name, predictor=V)
        assert nuisance.sigma.square().tolist() == pytest.approx(allocation)
        found[name] = drift(trained(nuisance, 20))
        assert found[name] == pytest.approx(closed_form_drift(allocation, 20), rel=1e-3)
    assert found["cube_root"] < 0.85 * min(found["proportional"], found["uniform"])


@pytest.mark.parametrize("weight", [0.05, 0.5, 50])
def test_water_filling_at_a_given_weight_is_the_constrained_optimum(weight):
    best = scipy.optimize.minimize(
        lambda mu: np.log(closed_form_drift(mu, weight)),
        EIGENVALUES,
        bounds=[(0, None)] * 3,
        constraints={"type": "eq", "fun": lambda mu: mu.sum() - 5.25},
        tol=1e-14,
    )
    found = estimate.allocate(NUISANCE, "cube_root", data=(X, X @ V), weight=weight)
    assert found.sigma.square().tolist() == pytest.approx(best.x, abs=1e-3)


def test_lemma_c_random_subspaces_average_to_isotropic():
    mean = torch.stack([covariance(nuisance_for_arm("wrong", NUISANCE, seed)) for seed in range(1500)]).mean(0)
    assert nuisance_for_arm("isotropic", NUISANCE, 0).sigma ** 2 == pytest.approx(5.25 / D)
    torch.testing.assert_close(mean, 5.25 / D * torch.eye(D).double(), atol=0.08, rtol=0)


@pytest.mark.parametrize("weight", [0.1, 10])
def test_corollary_e_the_signal_arm_raises_the_task_loss(weight):
    """All the energy goes along v, so the loss rises from 0 to ‖v‖² (λE / (1 + λE))². Beside v, it stays 0."""
    beside = Subspace(AXES[4:], [2.0, 1.0])
    losses = [float((trained(beside, weight, arm) - V).square().sum()) for arm in ("matched", "signal")]
    assert losses == pytest.approx([0, float(V @ V) * (5 * weight / (1 + 5 * weight)) ** 2], abs=1e-6)


@pytest.mark.parametrize("penalty", ["difference", "jvp"])
def test_sampled_penalties_reach_the_exact_ones_solution(penalty):
    expected = torch.linalg.solve(torch.eye(D) + 2 * covariance(NUISANCE), V)
    torch.testing.assert_close(trained(NUISANCE, 2, penalty=penalty, x=X.repeat(2000, 1)), expected, atol=0.01, rtol=0)
