"""Every estimator against one planted subspace."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pmh_lightning import estimate
from pmh_lightning.callbacks import LayerOutput
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import Isotropic, Subspace
from pmh_lightning.nuisance.base import innermost

WIDTH = 24
ROTATION = torch.linalg.qr(torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(3))).Q
BASIS, CLASS_MEANS = ROTATION[:2], 4 * ROTATION[2:5]
PLANTED = Subspace(BASIS, [3.0, 2.0])


def content(count):
    """Its classes lie further apart than the nuisance moves anything."""
    y = torch.arange(count) % 3
    return CLASS_MEANS[y] + 0.7 * torch.randn(count, WIDTH), y


def moved(x, noise=0.0):
    return x + PLANTED.sample(x) + noise * torch.randn_like(x)


def shifted_content(count):
    x, y = content(count)
    return moved(x), y


def from_pairs(count):
    x, _ = content(count)
    return estimate.from_pairs(x, moved(x, 0.7))


def from_rewrites(count):
    x, _ = content(count)
    return estimate.from_rewrites(x, [x + 3 * style + torch.randn_like(x) for style in BASIS])


def from_sequences(count):
    frames = content(count // 10)[0].repeat_interleave(10, dim=0)
    return estimate.from_sequences(moved(frames, 0.7).view(-1, 10, WIDTH))


def from_environments(count):
    corners = [0 * BASIS[0], 3 * BASIS[0], 3 * BASIS[1], 2 * BASIS.sum(0)]
    return estimate.from_environments(
        [(x + corner, y) for corner in corners for x, y in [content(count)]], by_class=True
    )


def from_attacks(count):
    """The model looks only along the planted directions, and a short attack leaves some of its random start."""
    model = nn.Linear(WIDTH, 3, bias=False)
    model.weight.data = torch.tensor([[1.0, 0], [-0.5, 0.9], [-0.5, -0.9]]) @ BASIS
    return estimate.from_attacks(content(count), model, estimate.PGD(1.0, steps=1, step_size=1.0, norm="l2"))


def from_tokens(count):
    return estimate.from_tokens(shifted_content(count)[0], [range(label, count, 3) for label in range(3)])


ESTIMATORS = {
    "D1 paired": from_pairs,
    "D1 by class": lambda n: estimate.from_domains(content(n), shifted_content(n), by_class=True),
    "D1 unlabelled": lambda n: estimate.from_domains(content(2 * n)[0], shifted_content(n)[0]),
    "D3": lambda n: estimate.from_augmentation(content(n), lambda x: moved(x, 0.7)),
    "D4": lambda n: estimate.from_domain_gram(content(n), shifted_content(n), by_class=True),
    "D5 tokens": from_tokens,
    "D6": from_sequences,
    "D7 rewrites": from_rewrites,
    "D7 attacks": from_attacks,
    "scatter": lambda n: estimate.from_class_scatter(shifted_content(n)),
    "environments": from_environments,
}


def error(found, basis=BASIS):
    """The sine of the largest angle between the two subspaces."""
    (subspace,) = innermost(found)
    return (1 - torch.linalg.svdvals(subspace.basis[: len(basis)] @ basis.T).min() ** 2).clamp_min(0).sqrt().item()


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_planted_subspace_and_its_rank_are_recovered_ever_better(name):
    few, many = ESTIMATORS[name](150), ESTIMATORS[name](2400)
    assert error(many) < min(0.12, 0.6 * error(few))
    assert len(innermost(many)[0].basis) == 2
    assert estimate.preflight(many).status != "stop"


def test_the_signal_subspace_is_recovered_ever_better_for_classes_and_for_values():
    between = torch.linalg.qr((CLASS_MEANS[1:] - CLASS_MEANS[0]).T).Q.T
    assert (
        error(estimate.signal_subspace(content(2400)), between)
        < 0.6 * error(estimate.signal_subspace(content(150)), between)
        < 0.1
    )
    x = torch.randn(2400, WIDTH)
    y = x @ BASIS.T + 3 + torch.randn(2400, 2)
    assert error(estimate.signal_subspace((x, y))) < min(
        0.15, 0.6 * error(estimate.signal_subspace((x[:150], y[:150])))
    )


def test_a_subspace_within_named_coordinates_is_recovered_ever_better_and_nothing_outside_them():
    def found(count):
        table = torch.cat([moved(torch.zeros(count, WIDTH), 0.7) + 5, 9 * torch.randn(count, 2)], dim=1)
        names = [f"sensor_{i}" for i in range(WIDTH)] + ["age", "size"]
        subspace = estimate.from_coordinates(table, names[:WIDTH], rank=2, names=names)
        assert subspace.basis[:, WIDTH:].abs().max() < 1e-6
        return error(Subspace(subspace.basis[:, :WIDTH], 1.0))

    assert found(2400) < min(0.12, 0.6 * found(150))


@pytest.mark.parametrize("paired", [True, False])
def test_the_noise_level_is_recovered_ever_better(paired):
    def miss(count):
        clean, other = content(count)[0], content(count)[0]
        noisy = (clean if paired else other) + 0.8 * torch.randn_like(clean)
        return abs(estimate.from_noise(clean, noisy, paired=paired).sigma - 0.8)

    few, many = (np.mean([miss(count) for _ in range(8)]) for count in (30, 1500))
    assert many < min(0.02, 0.5 * few)


def covariance(subspace):
    factor = (subspace.basis.flatten(1) * subspace.sigma[:, None]).double().numpy()
    return factor.T @ factor


def top(matrix, rank):
    values, vectors = np.linalg.eigh(matrix)
    return (vectors[:, -rank:] * values[-rank:]) @ vectors[:, -rank:].T


def test_the_domain_gram_is_the_second_moment_over_all_pairs():
    source, target = content(40)[0], shifted_content(25)[0] + 1
    differences = (target[:, None] - source).flatten(0, 1).double().numpy()
    expected = top(differences.T @ differences / len(differences), 5)
    assert covariance(estimate.from_domain_gram(source, target, 5)) == pytest.approx(expected, abs=1e-4)


def test_domains_give_the_shift_in_mean_and_the_covariance_gained():
    source, target = content(3000)[0], shifted_content(2000)[0] + 2 * ROTATION[7]
    shift = (target.mean(0) - source.mean(0)).numpy()
    expected = top(np.outer(shift, shift) + np.cov(target.T) - np.cov(source.T), 3)
    assert covariance(estimate.from_domains(source, target)) == pytest.approx(expected, abs=0.05)


def test_by_class_a_change_in_the_classes_shares_is_no_nuisance():
    x, y = shifted_content(3000)
    skewed = x[(y == 0) | (torch.arange(3000) < 300)], y[(y == 0) | (torch.arange(3000) < 300)]
    assert len(estimate.from_domains(content(3000), skewed).basis) == 3
    assert len(estimate.from_domains(content(3000), skewed, by_class=True).basis) == 2


def test_class_scatter_is_the_pooled_covariance_whatever_the_batches():
    x, y = shifted_content(100)
    expected = sum(np.cov(x[y == c].T) * ((y == c).sum().item() - 1) for c in range(3)) / 97
    found = estimate.from_class_scatter(DataLoader(TensorDataset(x + 1000 * ROTATION[9], y), 7, shuffle=True), WIDTH)
    assert covariance(found) == pytest.approx(expected, abs=1e-3)


def test_environments_may_be_told_apart_by_a_key():
    x, y = content(600)
    site = torch.arange(600) // 200
    x = x + 4 * torch.cat([BASIS, 0 * BASIS[:1]])[site]
    by_key = estimate.from_environments([{"x": x, "y": y, "site": site}], key="site")
    assert covariance(by_key) == pytest.approx(covariance(estimate.from_environments(list(x.split(200)))), abs=1e-5)
    assert covariance(by_key) == pytest.approx(np.cov(torch.stack([part.mean(0) for part in x.split(200)]).T), abs=0.05)


def test_sequences_of_any_length_and_layout_leave_their_padding_out():
    frames = moved(torch.zeros(40, WIDTH), 0.1).view(4, 10, WIDTH)
    padded = torch.cat([frames, torch.zeros(4, 3, WIDTH)], dim=1)
    steps = frames.diff(dim=1).flatten(0, 1).double().numpy()
    for found, x in (
        (estimate.from_sequences([padded[:2], frames[2:]], 2, padding=0), torch.zeros(5, 7, WIDTH)),
        (estimate.from_sequences(frames.mT, 2, time_dim=2), torch.zeros(5, WIDTH, 7)),
    ):
        assert covariance(found.nuisance) == pytest.approx(top(steps.T @ steps / 36, 2), abs=1e-4)
        assert found.sample(x).shape == x.shape
        assert found.sample(torch.zeros(5, WIDTH)).shape == (5, WIDTH)


@pytest.mark.parametrize("estimator", ["pairs", "domains"])
def test_wide_rows_are_estimated_from_a_sketch_that_drops_most_directions(estimator):
    basis = torch.linalg.qr(torch.randn(20_000, 2)).Q.T
    clean, other = torch.randn(2, 700, 20_000).mul_(0.05)
    shifted = other + Subspace(basis, [3.0, 2.0]).sample(clean)
    found = getattr(estimate, f"from_{estimator}")(clean, shifted)
    assert len(found.basis) == 2
    assert error(found, basis) < 0.2
    assert found.sigma.tolist() == pytest.approx([3, 2], rel=0.1)


def test_a_hidden_layer_is_estimated_in_eval_mode_and_the_model_is_left_as_it_was():
    model = nn.Sequential(nn.Linear(WIDTH, 10), nn.Dropout(0.5), nn.BatchNorm1d(10), nn.Linear(10, 3))
    model[3].eval()
    found = estimate.from_augmentation(content(500), PLANTED, features=LayerOutput(model, "2"))
    assert len(found.basis) == 2
    assert error(found, torch.linalg.qr(model[0].weight.detach() @ BASIS.T).Q.T) < 2e-3
    assert [layer.training for layer in model] == [True, True, True, False]
    assert model[2].num_batches_tracked == 0


def test_rank_deficient_and_bf16_data_work():
    x = content(300)[0]
    x[:, 12:] = 0
    flat = Subspace(torch.cat([BASIS[:, :12], torch.zeros(2, 12)], dim=1), 3.0)
    span = torch.linalg.qr(flat.basis.T).Q.T
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        found = estimate.from_pairs(x.to(dtype), (x + flat.sample(x)).to(dtype))
        assert (len(found.basis), error(found, span.to(found.basis)) < 0.01) == (2, True)
        assert found.sample(x.to(dtype)).dtype == dtype
    assert len(estimate.from_class_scatter((x.bfloat16(), torch.arange(300) % 3)).basis) == 12
    assert len(estimate.from_domains(x.bfloat16(), (x + flat.sample(x)).bfloat16()).basis) == 2


def test_files_and_data_sets_give_what_tensors_give():
    x, y = shifted_content(100)
    np.savez("rows.npz", X=x.numpy(), y=y.numpy()[:, None].astype(float))
    np.save("rows.npy", x.numpy())
    expected = estimate.from_class_scatter((x, y)).sigma
    for source in ("rows.npz", TensorDataset(x, y), [{"pixel_values": x, "labels": y}]):
        torch.testing.assert_close(estimate.from_class_scatter(source).sigma, expected)
    torch.testing.assert_close(
        estimate.from_pairs("rows.npy", (2 * x).split(50)).sigma, estimate.from_pairs(x, 2 * x).sigma
    )


def test_estimating_leaves_the_global_random_state_alone():
    data, before = DataLoader(TensorDataset(*content(50)), 8, shuffle=True), torch.get_rng_state()
    estimate.from_augmentation(data, [Isotropic(0.1), moved], draws=2)
    assert torch.equal(torch.get_rng_state(), before)


X, Y = content(200)
BROKEN = X.clone().index_fill(0, torch.tensor([150]), torch.nan)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: estimate.from_domains(X, BROKEN), "`target`: sample 150 holds NaN"),
        (lambda: estimate.from_class_scatter((BROKEN, Y)), "`data`: sample 150 holds NaN"),
        (lambda: estimate.from_environments([X, X, BROKEN]), r"environments\[2\]`: sample 150"),
        (lambda: estimate.from_rewrites(X, [X + 1, BROKEN]), r"rewrites\[1\]`: sample 150"),
        (lambda: estimate.from_augmentation(X, torch.log), r"augmentation\(data\)`: sample 0"),
        (lambda: estimate.from_augmentation(X, lambda x: x[:, :3]), "same shape"),
        (lambda: estimate.from_domains(X, X[:, :3]), r"those of `target` have \(3,\)"),
        (lambda: estimate.from_domains((X, Y), X, by_class=True), "`target`: each sample needs one whole number"),
        (lambda: estimate.from_domains((X, Y), (X, Y + 5), by_class=True), "No class is in two domains"),
        (lambda: estimate.from_domains(iter([X]), X), "more than once"),
        (lambda: estimate.from_domains("missing.npy", X), "missing.npy does not exist"),
        (lambda: estimate.from_environments(X), "give a list"),
        (lambda: estimate.from_environments([X]), "only one environment"),
        (lambda: estimate.from_environments([(X, Y)], key="site"), "`key`: the batch holds no tensor 'site'"),
        (lambda: estimate.from_class_scatter((X[:3], Y[:3])), "one of each class"),
        (lambda: estimate.from_class_scatter((X, Y[:5])), "one label for each sample"),
        (lambda: estimate.from_coordinates(X, [WIDTH]), "indices below 24"),
        (lambda: estimate.from_coordinates(X[:, :2], ["gian"], names=["age", "gain"]), "Did you mean 'gain'"),
        (lambda: estimate.from_sequences(X), "not sequences"),
        (lambda: estimate.from_sequences(X[:, None]), "no sequence has two frames"),
        (lambda: estimate.from_tokens(X, [1, 200]), "id 200"),
        (lambda: estimate.from_noise(2 * X, X, paired=False), "swapped"),
        (lambda: estimate.from_attacks(X, nn.Linear(WIDTH, 3), estimate.PGD(1)), "needs each sample's label"),
        (lambda: estimate.signal_subspace((X, 0 * Y)), "do not vary"),
        (lambda: estimate.from_pairs(X[0], X[1]), r"For one sample, pass `x\[None\]"),
        (lambda: LayerOutput(nn.Sequential(nn.ReLU()), "1"), "`layer`: '1' is not known"),
    ],
)
def test_bad_data_is_named(call, message):
    with pytest.raises(PMHError, match=message):
        call()


def test_a_data_set_of_graphs_gives_what_its_nodes_give():
    geometric = pytest.importorskip("torch_geometric")
    graphs = geometric.datasets.FakeDataset(4, avg_num_nodes=10, avg_degree=2, num_channels=3)
    nodes = torch.cat([graph.x for graph in graphs])
    torch.testing.assert_close(*(estimate.from_coordinates(data, [0, 1]).sigma for data in (graphs, nodes)))


def test_an_attack_reads_the_logits_of_a_hugging_face_output():
    class Wrapping(nn.Sequential):
        def forward(self, x):
            return SimpleNamespace(logits=super().forward(x))

    data, layer = content(30), nn.Linear(WIDTH, 3)
    found, expected = (estimate.from_attacks(data, model, estimate.PGD(0.1, 1)) for model in (Wrapping(layer), layer))
    torch.testing.assert_close(found.basis, expected.basis)
