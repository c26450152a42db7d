"""The rank that is chosen when none is given."""

import pytest
import torch

from pmh_lightning import estimate


def differences(rows, sigmas, width=200, noise=0.0):
    """The same directions whatever the number of rows."""
    basis = torch.linalg.qr(torch.randn(width, len(sigmas), generator=torch.Generator().manual_seed(0))).Q.T
    return torch.randn(rows, len(sigmas)) * torch.tensor(sigmas) @ basis + noise * torch.randn(rows, width)


def from_differences(found):
    return estimate.from_pairs(torch.zeros_like(found), found)


def test_directions_beyond_the_widest_gap_are_kept_while_they_cover_other_rows():
    sigmas = [30.0, 1.0, 0.9, 0.8, 0.7, 0.6]
    found = from_differences(differences(200, sigmas, noise=0.1))
    assert len(found.basis) == 6
    fresh = differences(500, sigmas)
    assert (fresh - fresh @ found.basis.T @ found.basis).square().sum(dim=1).mean() < 0.1


def test_a_few_pairs_of_a_rich_shift_keep_all_their_directions():
    assert len(from_differences(differences(30, [30.0, *(0.95**k for k in range(40))])).basis) == 30


@pytest.mark.parametrize("rows", [30, 400])
def test_directions_of_noise_are_not_kept(rows):
    assert len(from_differences(differences(rows, [5.0, 4.0], noise=0.1)).basis) == 2
