import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from pmh_lightning import estimate
from pmh_lightning.errors import PMHError


def planted(count, width=40, noise=0.02):
    basis = torch.linalg.qr(torch.randn(width, 3)).Q.T
    clean = torch.randn(count, width)
    delta = (torch.randn(count, 3) * torch.tensor([2.0, 1.0, 0.5])) @ basis + noise * torch.randn(count, width)
    return clean, clean + delta, basis


def test_the_estimate_is_the_top_of_numpys_eigendecomposition():
    clean, shifted, _ = planted(1000)
    delta = (shifted - clean).double().numpy()
    values, vectors = np.linalg.eigh(delta.T @ delta / 1000)
    found = estimate.from_pairs(clean, shifted, rank=2)
    assert found.sigma.square().tolist() == pytest.approx(values[:-3:-1], rel=1e-5)
    assert np.abs(found.basis.numpy() @ vectors[:, :-3:-1]) == pytest.approx(np.eye(2), abs=1e-5)
    assert found.eigengap == pytest.approx(values[-2] / values[-3], rel=1e-5)


@pytest.mark.parametrize(("width", "noise"), [(40, 0.02), (40, 0), (600, 0.02)])
def test_a_planted_subspace_and_its_rank_are_recovered(width, noise):
    clean, shifted, basis = planted(1500, width, noise)
    found = estimate.from_pairs(clean.view(1500, 2, -1), shifted.view(1500, 2, -1))
    assert found.basis.shape == (3, 2, width // 2)
    assert torch.linalg.svdvals(found.basis.flatten(1) @ basis.T).min() > 0.99
    assert found.eigengap > 50


def test_loaders_of_different_batch_sizes_give_what_tensors_give():
    clean, shifted, _ = planted(100)
    found = estimate.from_pairs(DataLoader(TensorDataset(clean, torch.arange(100)), 7), DataLoader(shifted, 32))
    torch.testing.assert_close(found.sigma, estimate.from_pairs(clean.numpy(), shifted.numpy()).sigma)


def test_a_constant_darkening_of_bytes_is_one_direction():
    clean = torch.full((5, 4), 10, dtype=torch.uint8)
    assert estimate.from_pairs(clean, clean - 3).sigma.tolist() == pytest.approx([6])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(3, 2), torch.zeros(4, 2)), "`clean` ends after 3 samples"),
        ((torch.ones(3, 2), torch.zeros(3, 5)), r"\(2,\), and those of `shifted` have \(5,\)"),
        ((torch.ones(3, 2), torch.ones(3, 2)), "Every difference is zero"),
        ((torch.ones(0, 2), torch.ones(0, 2)), "no samples"),
        ((torch.ones(3, 2), torch.zeros(3, 2), 2), "span 1 directions"),
        ((torch.ones(3, 2), torch.zeros(3, 2), 0), "`rank`: got 0"),
        ((torch.ones(2, 1), torch.tensor([[0.0], [torch.nan]])), "`shifted`: sample 1 holds NaN"),
        ((DataLoader(torch.ones(3, 2), shuffle=True), torch.zeros(3, 2)), "shuffle=False"),
    ],
)
def test_bad_pairs_are_named(arguments, message):
    with pytest.raises(PMHError, match=message):
        estimate.from_pairs(*arguments)
