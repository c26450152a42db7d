"""The exact meaning of the two schemes and the six arms."""

import math
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pmh_lightning import PMHCallback
from pmh_lightning.errors import PMHError, PMHWarning
from pmh_lightning.nuisance import Isotropic, Subspace, Transform
from tests.callbacks.oracle import shared_batch_norm
from tests.support import (
    ByHand,
    History,
    Net,
    Recorded,
    assert_same_training,
    batches,
    exact,
    fit,
    loader,
    rows,
    squared_distance,
    trainer,
    weights,
    wobble,
)

schemes = pytest.mark.parametrize("scheme", ["mixed", "paired"])
# The penalty is meant to be zero in the tests that carry this.
allow_zero = pytest.mark.filterwarnings("ignore:The penalty has been exactly zero")


def written_out(step, *between):
    """A ``Net`` whose loss is ``step(net, x, y)``."""

    class WrittenOut(Net):
        def training_step(self, batch, batch_idx):
            return step(self, *batch)

    return WrittenOut(*between)


@schemes
def test_training_equals_a_hand_written_module_and_differs_from_plain_training(scheme):
    trained = fit(Net(), exact(scheme))
    assert_same_training(trained, fit(ByHand(scheme)))
    assert (weights(trained) - weights(fit(Net(), exact(scheme, weight=0)))).abs().max() > 1e-3


@schemes
def test_a_fraction_of_the_rows_equals_a_hand_written_module(scheme):
    nuisance = Recorded(Isotropic(0.3))
    trained = fit(Net(), PMHCallback(nuisance, scheme=scheme, fraction=0.375, weight=2.0, ramp=0, unit="rows"))
    draws = iter(zip(nuisance.rows, nuisance.deltas, strict=True))

    def step(net, x, y):
        chosen, delta = next(draws)
        index = torch.cdist(chosen, x).argmin(1)
        assert len(index.unique()) == 3
        moved = x.clone()
        moved[index] += delta
        clean, perturbed = (F.normalize(net.backbone(batch)[index]) for batch in (x, moved))
        if scheme == "mixed":
            return F.cross_entropy(net(moved), y) + 2 * squared_distance(clean.detach(), perturbed)
        return F.cross_entropy(net(x), y) + 2 * squared_distance(clean, perturbed)

    assert_same_training(trained, fit(written_out(step)))


@schemes
def test_by_batches_every_fourth_batch_is_perturbed_whole_and_its_penalty_counts_four_times(scheme):
    turns = iter(range(12))

    def step(net, x, y):
        if next(turns) % 4:
            return F.cross_entropy(net(x), y)
        clean, perturbed = net.backbone(x), net.backbone(wobble(x))
        loss = F.cross_entropy(net.head(perturbed if scheme == "mixed" else clean), y)
        return loss + 4 * 0.7 * squared_distance(clean.detach() if scheme == "mixed" else clean, perturbed)

    options = {"data": loader(96), "max_epochs": 1}
    assert_same_training(
        fit(Net(), exact(scheme, fraction=0.25, unit="batches"), **options), fit(written_out(step), **options)
    )


def test_layers_are_averaged_and_read_before_an_in_place_activation():
    def step(net, x, y):
        penalties = [squared_distance(part(x), part(wobble(x))) for part in (net.backbone[0], net.backbone[:4])]
        return F.cross_entropy(net(x), y) + 0.7 * sum(penalties) / 2

    found = fit(Net(nn.ReLU(inplace=True)), exact("paired", layers="backbone.[03]"))
    assert_same_training(found, fit(written_out(step, nn.ReLU())))


@schemes
def test_noise_can_be_added_at_a_hidden_layer(scheme):
    def step(net, x, y):
        hidden = net.backbone[0](x)
        clean, perturbed = net.backbone[1:](hidden), net.backbone[1:](hidden + (wobble(hidden) - hidden).detach())
        if scheme == "mixed":
            return F.cross_entropy(net.head(perturbed), y) + 0.7 * squared_distance(clean.detach(), perturbed)
        return F.cross_entropy(net.head(clean), y) + 0.7 * squared_distance(clean, perturbed)

    assert_same_training(fit(Net(), exact(scheme, inject="backbone.0")), fit(written_out(step)))


def test_the_authors_recipe_equals_a_hand_written_module():
    def step(net, x, y):
        clean, perturbed = net.backbone(x), net.backbone(wobble(x))
        loss = 0.75 * F.cross_entropy(net.head(clean), y) + 0.25 * F.cross_entropy(net.head(perturbed), y)
        penalty = 5 * squared_distance(F.normalize(clean).detach(), F.normalize(perturbed))
        return loss + penalty * min(1, 0.3 * loss.item() / penalty.item())

    expected, history = written_out(step, nn.BatchNorm1d(8)), History()
    shared_batch_norm(expected)
    options = {"normalize": True, "stop_gradient": True, "task_mix": 0.25, "cap": 0.3, "weight": 5.0}
    found = fit(Net(nn.BatchNorm1d(8)), exact("paired", **options), history)
    torch.testing.assert_close(found.state_dict(), fit(expected).state_dict())
    assert max(history["share"]) == pytest.approx(0.3)


@schemes
@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}])
def test_batch_norm_lends_its_statistics_to_the_second_pass_and_counts_each_batch_once(scheme, options):
    class FirstPassFirst(ByHand):
        def loss_and_penalty(self, x, y):
            if scheme == "paired":
                return super().loss_and_penalty(x, y)
            perturbed = self.backbone(wobble(x))
            return F.cross_entropy(self.head(perturbed), y), 0.7 * squared_distance(
                self.backbone(x).detach(), perturbed
            )

    expected = FirstPassFirst(scheme, nn.BatchNorm1d(8, **options))
    shared_batch_norm(expected)
    found = fit(Net(nn.BatchNorm1d(8, **options)), exact(scheme), precision="64-true")
    torch.testing.assert_close(found.state_dict(), fit(expected, precision="64-true").state_dict())


@schemes
def test_batch_norm_does_not_hide_a_shift_that_all_rows_share(scheme):
    history = History()
    fit(Net(nn.BatchNorm1d(8)), PMHCallback(Transform(lambda x: x + 1), scheme=scheme, fraction=1), history)
    assert history["penalty"][0] > 0.1


@allow_zero
@schemes
@pytest.mark.parametrize("fraction", [1, 0.5, 0.25])
@pytest.mark.parametrize("kinds", ["dropout", "batch_norm", "dropout batch_norm", "spectral_norm"])
def test_the_penalty_is_zero_without_noise_and_training_is_unchanged(scheme, fraction, kinds):
    def net():
        torch.manual_seed(0)
        layers = {"dropout": nn.Dropout(0.3), "batch_norm": nn.BatchNorm1d(8)}
        layers["spectral_norm"] = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        return Net(*(layers[kind] for kind in kinds.split()))

    history = History()
    found = fit(net(), PMHCallback(Isotropic(0), scheme=scheme, fraction=fraction), history)
    assert 0 <= max(history["penalty"]) < 1e-11
    torch.testing.assert_close(found.state_dict(), fit(net()).state_dict())


@allow_zero
def test_dropout_that_is_switched_on_later_does_not_reach_the_penalty():
    class Late(Net):
        def on_train_epoch_start(self):
            self.backbone[1].p = 0.5 * self.current_epoch

    history = History()
    fit(Late(nn.Dropout(0)), PMHCallback(Isotropic(0), fraction=0.5), history)
    assert max(history["penalty"]) < 1e-11


def test_an_encoder_with_dropout_takes_whole_batches_at_a_weight_scaled_to_match():
    nuisance = Recorded(Transform(wobble))
    callback = PMHCallback(nuisance, scheme="paired", fraction=0.25, weight=0.1, ramp=0, normalize=False)
    trained = fit(Net(nn.Dropout(0.2)), callback, data=loader(320), max_epochs=1)
    assert [len(x) for x in nuisance.rows] == [8] * 10

    def step(net, x, y):
        state = torch.get_rng_state()
        clean = net.backbone(x)
        loss = F.cross_entropy(net.head(clean), y)
        if not any(torch.equal(x, seen) for seen in nuisance.rows):
            return loss
        torch.set_rng_state(state)
        return loss + 0.4 * squared_distance(clean, net.backbone(wobble(x)))

    assert_same_training(trained, fit(written_out(step, nn.Dropout(0.2)), data=loader(320), max_epochs=1))


@schemes
@pytest.mark.parametrize("rank", [None, 2])
def test_for_a_linear_encoder_the_mean_penalty_is_the_trace_of_jtj_sigma(scheme, rank):
    basis, sigma = (
        (torch.eye(6), torch.full((6,), 0.3)) if rank is None else (torch.randn(2, 6), torch.tensor([0.5, 0.2]))
    )
    nuisance = Isotropic(0.3) if rank is None else Subspace(basis, sigma)
    net, history = Net(lr=0), History()
    net.backbone = nn.Linear(6, 8)
    fit(net, PMHCallback(nuisance, scheme=scheme, fraction=0.5, normalize=False), history, data=loader(40_000, 4000))
    jacobian = net.backbone.weight.detach()
    expected = torch.trace(jacobian.T @ jacobian @ basis.T @ sigma.square().diag() @ basis)
    assert sum(history["penalty"]) / 20 == pytest.approx(expected.item(), rel=0.02)


@pytest.mark.parametrize("options", [{"arm": "erm"}, {"arm": "erm", "scheme": "paired"}])
def test_erm_is_bit_identical_to_no_callback(options):
    def train(*callbacks):
        net = fit(Net(nn.BatchNorm1d(8), nn.Dropout(0.2)), *callbacks, data=loader(shuffle=True))
        return net.state_dict(), torch.get_rng_state()

    torch.testing.assert_close(train(PMHCallback(Isotropic(1), **options)), train(), atol=0, rtol=0)


@schemes
def test_augment_is_the_task_loss_on_perturbed_rows(scheme):
    expected = fit(written_out(lambda net, x, y: F.cross_entropy(net(wobble(x)), y)))
    assert_same_training(fit(Net(), exact(scheme, arm="augment")), expected)


@pytest.mark.parametrize("arm", ["augment", "matched", "isotropic", "wrong", "signal"])
def test_every_arm_sees_the_data_order_and_dropout_of_plain_training(arm):
    def seen(*callbacks):
        draws = []

        def step(net, x, y):
            loss = F.cross_entropy(net(x), y)
            draws.append((x, torch.rand(1)))
            return loss

        fit(written_out(step, nn.Dropout(0.2)), *callbacks, data=loader(shuffle=True))
        return draws

    nuisance = Transform(lambda x: x + torch.rand_like(x))
    torch.testing.assert_close(seen(PMHCallback(nuisance, arm=arm, fraction=0.5)), seen(), atol=0, rtol=0)


@pytest.mark.parametrize("given", [False, True])
def test_the_signal_arm_moves_rows_along_the_difference_of_the_class_means_or_the_users_direction(given):
    x, _ = rows(64)
    y = torch.arange(64) // 32  # sorted by class
    direction = torch.eye(6)[4] if given else x[32:].mean(0) - x[:32].mean(0)
    net, inputs = Net(), []
    net.backbone.register_forward_pre_hook(
        lambda module, args: inputs.append(args[0]) if torch.is_grad_enabled() else None
    )
    callback = PMHCallback(Isotropic(0.2), arm="signal", fraction=1, signal=direction[None] if given else None)
    fit(net, callback, data=torch.utils.data.DataLoader(list(zip(x, y, strict=True)), 16), max_epochs=1)
    assert F.cosine_similarity(torch.cat(inputs[-4:]) - x, direction[None]).abs().min() > 0.999


@pytest.mark.parametrize(("batch_size", "fraction"), [(8, 0.3), (2, 0.1)])
def test_the_share_of_rows_is_right_on_average_and_no_position_is_favoured(batch_size, fraction):
    nuisance, (x, y) = Recorded(Isotropic(0.1)), rows(batch_size)
    fit(Net(), PMHCallback(nuisance, arm="augment", fraction=fraction), data=batches(*[(x, y)] * 300), max_epochs=1)
    counts = torch.cdist(torch.cat(nuisance.rows), x).argmin(1).bincount()
    assert counts.sum() == pytest.approx(300 * batch_size * fraction, abs=2)
    assert counts.min() > 0.6 * counts.max()


@pytest.mark.parametrize(("warmup", "ramp"), [(2, 4), (0.25, 0.5), (2, None)])
def test_the_weight_is_zero_then_rises_on_a_cosine_and_nothing_is_perturbed_before(warmup, ramp):
    nuisance, history = Recorded(Isotropic(0.1)), History()
    fit(Net(), PMHCallback(nuisance, weight=3.0, warmup=warmup, ramp=ramp, unit="rows"), history)
    assert history["weight"] == pytest.approx([0, 0, *(3 * math.sin(math.pi * t / 8) ** 2 for t in range(5)), 3])
    assert len(nuisance.rows) == 6


def test_the_logs_give_the_penalty_before_weight_and_cap_and_its_share_after():
    history, (x, y), net = History(), rows(8), Net(lr=0)
    fit(net, exact("paired"), history, data=batches((x, y)))
    penalty = squared_distance(net.backbone(x), net.backbone(wobble(x))).item()
    assert history["penalty"][0] == pytest.approx(penalty, rel=1e-5)
    assert history["share"][0] == pytest.approx(0.7 * penalty / F.cross_entropy(net(x), y).item(), rel=1e-5)


def test_the_noise_follows_the_global_seed_unless_the_callback_has_its_own():
    def first_noise(global_seed, **options):
        nuisance = Recorded(Isotropic(1))
        torch.manual_seed(global_seed)
        trainer(PMHCallback(nuisance, **options), max_epochs=1).fit(Net(), loader())
        return nuisance.deltas[0].tolist()

    assert first_noise(1) == first_noise(1) != first_noise(2)
    assert first_noise(1, seed=3) == first_noise(2, seed=3) != first_noise(1, seed=4)


@schemes
@pytest.mark.parametrize("unit", ["batches", "rows"])
def test_a_distance_of_ones_own_gets_each_layer_and_the_clean_inputs(scheme, unit):
    def distance(clean, perturbed, inputs):
        weights = inputs["x"][:, :1].abs()
        return (weights * (clean[0] - perturbed[0]).abs()).mean() + 2 * (clean[1] - perturbed[1]).pow(4).mean()

    def step(net, x, y):
        clean, perturbed = ([net.backbone[0](z), net.backbone(z)] for z in (x, wobble(x)))
        clean = [layer.detach() for layer in clean] if scheme == "mixed" else clean
        loss = F.cross_entropy(net(wobble(x) if scheme == "mixed" else x), y)
        return loss + 0.7 * distance(clean, perturbed, {"x": x})

    callback = exact(scheme, layers=["backbone", "backbone.0"], distance=distance, unit=unit)
    assert_same_training(fit(Net(), callback), fit(written_out(step)))
    with pytest.raises(PMHError, match="keeps the features' gradient"):
        fit(Net(), exact(scheme, distance=lambda *arguments: torch.ones(())))


def test_a_hard_cap_takes_the_gradient_of_the_steps_that_exceed_it_and_warns_if_most_do():
    exceeded = []

    def step(net, x, y):
        loss, penalty = ByHand.loss_and_penalty(net, x, y)
        exceeded.append(bool(penalty > cap * loss))
        return loss + torch.minimum(penalty, cap * loss.detach())

    cap, by_hand = 0.022, written_out(step)
    by_hand.scheme = "paired"
    with warnings.catch_warnings(action="ignore"):
        assert_same_training(fit(Net(), exact("paired", cap=cap, hard_cap=True)), fit(by_hand))
    assert len(set(exceeded)) == 2
    with pytest.warns(PMHWarning, match="no gradient, on 100% of its steps"):
        assert_same_training(fit(Net(), exact("paired", cap=1e-6, hard_cap=True)), fit(Net()))
