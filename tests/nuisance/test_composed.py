import pytest
import torch
from safetensors.torch import save_file

from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import AtTokens, ByLayer, InPixels, Isotropic, Nuisance, PerPosition, Subspace, Transform
from pmh_lightning.nuisance.controls import nuisance_for_arm
from pmh_lightning.nuisance.factor import factor

LINE = Subspace(torch.tensor([[1.0, 2.0, 0.0]]), 1.0)
X = torch.zeros(40_000, 3, 2)
GAUSSIAN = [
    InPixels(Isotropic(0.5) + Subspace(torch.arange(6.0)[None] / 5, 1.0), std=[1, 2, 0.5]),
    PerPosition(LINE, dim=1, shared=True) + Isotropic(0.3),
]


def test_the_covariances_of_a_sum_add():
    delta = (LINE + Isotropic(0.5) + LINE).sample(X[..., 0])
    torch.testing.assert_close(delta.T.cov(), 2 * LINE.basis.T @ LINE.basis + 0.25 * torch.eye(3), atol=0.15, rtol=0)


@pytest.mark.parametrize("shared", [False, True])
def test_each_position_moves_along_the_basis_alone_or_with_the_others(shared):
    delta = PerPosition(LINE, dim=1, shared=shared).sample(X)
    torch.testing.assert_close(delta, delta[:, :1] * LINE.basis.view(1, 3, 1))
    assert delta[:, 0].T.corrcoef()[0, 1].item() == pytest.approx(float(shared), abs=0.02)


@pytest.mark.parametrize("nuisance", GAUSSIAN)
def test_the_factor_gives_the_covariance_of_the_draws(nuisance):
    rows = factor(nuisance, X).flatten(1)
    torch.testing.assert_close(nuisance.sample(X).flatten(1).T.cov(), rows.T @ rows, atol=0.12, rtol=0)


@pytest.mark.parametrize("nuisance", [GAUSSIAN[1], PerPosition(LINE, dim=1), Transform(lambda x: x + 1) + Isotropic(1)])
@pytest.mark.parametrize("arm", ["isotropic", "wrong", "signal"])
@pytest.mark.parametrize(
    "signal", [Subspace(torch.ones(1, 3, 2), 1.0), PerPosition(Subspace(torch.ones(1, 3), 1.0), 1)]
)
def test_every_arm_keeps_the_energy(nuisance, arm, signal):
    found = nuisance_for_arm(arm, nuisance, 0, signal).sample(X).square().sum()
    assert found.item() == pytest.approx(nuisance.sample(X).square().sum().item(), rel=0.04)


def test_any_nuisance_that_is_data_is_saved_and_loaded_whole():
    nuisance = ByLayer(
        {"a.b": InPixels(LINE + Isotropic(0.1), std=2, clamp=(0, 1)), "c": AtTokens(PerPosition(LINE), [4, 2])}
    )
    nuisance.save("deep/nuisance.safetensors")
    loaded = Nuisance.load("deep/nuisance.safetensors")
    assert (repr(loaded), loaded.nuisances["c"].tokens.tolist()) == (repr(nuisance), [2, 4])
    draws = [n.nuisances["a.b"].sample(X[:5, :, 0], torch.Generator().manual_seed(0)) for n in (loaded, nuisance)]
    torch.testing.assert_close(*draws)
    with pytest.raises(PMHError, match=r"Nuisance\.load"):
        Subspace.load("deep/nuisance.safetensors")
    with pytest.raises(PMHError, match="Transform is code"):
        (LINE + Transform(torch.neg)).save("code.safetensors")


def test_a_file_of_format_1_opens():
    metadata = {"kind": "pmh-lightning subspace", "format": "1", "eigengap": "inf"}
    save_file({"basis": LINE.basis, "sigma": torch.tensor([2.0])}, "old.safetensors", metadata)
    loaded = Subspace.load("old.safetensors")
    assert (loaded.basis.tolist(), loaded.sigma.tolist(), loaded.eigengap) == ([[1, 2, 0]], [2], torch.inf)
