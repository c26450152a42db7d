"""The losses and the measures, each against another library or a loop."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy.linalg import orthogonal_procrustes
from scipy.spatial.distance import cdist, pdist
from torch import nn

from pmh_lightning.adapters import Features, damage, losses, sliced
from pmh_lightning.errors import PMHError
from pmh_lightning.randomness import generator_for
from tests.adapters.support import classes_with_a_nuisance, seeded

CLEAN = torch.randn(12, 5, generator=seeded(0), dtype=torch.float64)
ADAPTED = CLEAN + torch.randn(3, 12, 5, generator=seeded(1), dtype=torch.float64)


def by_pot(x, y, directions):
    ot = pytest.importorskip("ot")
    return ot.sliced_wasserstein_distance(x.numpy(), y.numpy(), projections=directions.T.numpy(), p=2)


def test_the_sliced_distance_agrees_with_pot():
    directions = sliced.random_directions(20, 5, seeded(2)).double()
    assert directions.norm(dim=1).tolist() == pytest.approx([1] * 20)
    found = sliced.sliced_wasserstein(CLEAN, ADAPTED[0], directions)
    assert found == pytest.approx(by_pot(CLEAN, ADAPTED[0], directions))


@pytest.mark.parametrize("width", [5, 2])
def test_the_correlation_is_a_ratio_of_pots_distances_between_joint_and_shuffled_pairs(width):
    def dependence(x, y):
        generator = generator_for("cpu", 7)
        shuffle = torch.randperm(len(x), generator=generator)
        directions = sliced.random_directions(16, x.shape[1] + y.shape[1], generator).double()
        return by_pot(torch.cat([x, y], 1), torch.cat([x, y[shuffle]], 1), directions)

    x, y = torch.cat([CLEAN] * 3), torch.cat(list(ADAPTED[..., :width]))
    expected = dependence(x, y) / math.sqrt(dependence(x, x) * dependence(y, y))
    assert losses.wasserstein_correlation(CLEAN, ADAPTED[..., :width], 16, 7) == pytest.approx(-expected)


def test_the_correlation_is_one_for_a_copy_and_small_for_independent_rows():
    x, other = torch.randn(2, 2000, 3)
    assert sliced.wasserstein_correlation(x, x, 64, 0) == pytest.approx(1)
    assert sliced.wasserstein_correlation(x, other, 64, 0) < 0.2


def test_markov_wasserstein_is_the_mean_cost_of_transport_to_the_clean_point():
    ot = pytest.importorskip("ot")
    costs = [ot.emd2([], [], ot.dist(ADAPTED[:, row].numpy(), CLEAN[row, None].numpy())) for row in range(12)]
    assert losses.markov_wasserstein(CLEAN, ADAPTED) == pytest.approx(np.mean(costs))


def test_simclr_matches_a_loop_over_pairs():
    places = list(itertools.product(range(3), range(12)))
    liking = {
        (a, b): math.exp(torch.cosine_similarity(ADAPTED[a], ADAPTED[b], 0) / 0.5)
        for a, b in itertools.permutations(places, 2)
    }
    terms = [-math.log(liking[a, b] / sum(liking[a, c] for c in places if c != a)) for a, b in liking if a[1] == b[1]]
    assert losses.simclr(ADAPTED, 0.5) == pytest.approx(np.mean(terms))


def test_hsic_is_the_trace_of_the_centred_kernels():
    squared = [cdist(x, x, "sqeuclidean") for x in (np.tile(CLEAN, (3, 1)), np.concatenate(ADAPTED.numpy()))]
    (first, second), centring = (np.exp(-d / d.mean()) for d in squared), np.eye(36) - 1 / 36
    assert losses.hsic(CLEAN, ADAPTED) == pytest.approx(-np.trace(first @ centring @ second @ centring) / 35**2)


def affine(matrix, shift=0.0):
    layer = nn.Linear(*matrix.T.shape)
    layer.load_state_dict({"weight": matrix, "bias": torch.full((len(matrix),), shift)})
    return layer


def test_a_rigid_motion_distorts_nothing_and_a_scaling_leaves_only_a_residual():
    features, turn = classes_with_a_nuisance(), torch.linalg.qr(torch.randn(8, 8)).Q
    turned, grown = (damage(affine(factor * turn, 3.0), features) for factor in (1, 1.5))
    assert (turned.distortion, turned.rigid_residual, turned.scale) == pytest.approx((0, 0, 1), abs=1e-4)
    assert (grown.distortion, grown.rigid_residual, grown.scale) == pytest.approx((0, 0.5, 1.5), abs=1e-4)
    assert grown.drift == pytest.approx(damage(nn.Identity(), features).drift, rel=1e-4)


def test_a_shift_is_its_own_sliced_distance():
    features = classes_with_a_nuisance()
    spread = float(features.clean.var(dim=0, correction=0).mean().sqrt())
    assert damage(affine(torch.eye(8), 2.0), features).sliced_wasserstein == pytest.approx(2 / spread, rel=0.1)


@pytest.mark.parametrize("width", [8, 3])
def test_distortion_and_residual_agree_with_scipy(width):
    features, adapter = classes_with_a_nuisance(40), nn.Sequential(nn.Linear(8, width), nn.Softplus())
    found = damage(adapter, features)
    old, new = (x.double().numpy() for x in (features.clean, adapter(features.clean).detach()))
    error = np.linalg.lstsq(pdist(new)[:, None], pdist(old))[1][0]
    assert found.distortion == pytest.approx(math.sqrt(error) / np.linalg.norm(pdist(old)))
    old, new = old - old.mean(0), np.pad(new - new.mean(0), ((0, 0), (0, 8 - width)))
    residual = new @ orthogonal_procrustes(new, old)[0] - old
    assert found.rigid_residual == pytest.approx(np.linalg.norm(residual) / np.linalg.norm(old))
    assert (found.sliced_wasserstein is None) == (width == 3)


def test_the_existing_head_is_scored_as_it_is_on_the_rows_that_have_a_class():
    clean = torch.tensor([[1.0, 0], [0, 1], [2, 0], [5, 0]])
    augmented = torch.tensor([[[0.0, 1], [0, 1], [0, 1], [0, 1]]])
    features, head = Features(clean, augmented, torch.tensor([0, 1, 0, -1])), nn.Dropout(1.0)
    kept, swapped = (damage(adapter, features, head) for adapter in (nn.Identity(), affine(1 - torch.eye(2))))
    assert (kept.head_clean, kept.head_augmented, swapped.head_clean) == pytest.approx((1, 1 / 3, 0))
    assert head.training
    with pytest.raises(PMHError, match="needs labels"):
        damage(nn.Identity(), Features(clean, augmented), head)
    with pytest.raises(PMHError, match="changes the features' width"):
        damage(nn.Linear(2, 1), features, head)
