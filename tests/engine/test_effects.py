"""With δ = 0, training equals plain training whatever the model does, or the callback refuses the model."""

import copy
import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from pmh_lightning import PMHCallback
from pmh_lightning.errors import PMHError, PMHWarning
from pmh_lightning.nuisance import Isotropic
from tests.callbacks.test_schemes import schemes, written_out
from tests.engine.parts import PARTS, UNSUPPORTED, Assembled, Momentum
from tests.support import (
    ByHand,
    Net,
    assert_same_training,
    batches,
    exact,
    fit,
    loader,
    rows,
    squared_distance,
    weights,
    wobble,
)

pytestmark = pytest.mark.filterwarnings("ignore:The penalty has been exactly zero")


def still(**options):
    return PMHCallback(Isotropic(0), **{"ramp": 0, "fraction": 0.5} | options)


def assert_trains_as_plain(names, **options):
    expected = fit(Assembled(names), max_epochs=1).everything()
    found = fit(Assembled(names), still(**options), max_epochs=1).everything()
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


@schemes
@pytest.mark.parametrize("name", PARTS)
def test_a_forward_pass_has_its_effects_once_a_step(name, scheme):
    assert_trains_as_plain([name], scheme=scheme, fraction=0.5 if scheme == "mixed" else 1)


@settings(max_examples=30)
@given(
    st.lists(st.sampled_from([*PARTS, *UNSUPPORTED]), min_size=1, max_size=4),
    st.sampled_from([{}, {"scheme": "paired"}, {"fraction": 1}, {"arm": "augment"}, {"warmup": 1}]),
)
def test_a_module_of_random_parts_trains_as_plain_or_is_refused(names, options):
    try:
        assert_trains_as_plain(names, **options)
    except PMHError:
        assert set(names) & set(UNSUPPORTED)


def test_a_step_that_differs_at_zero_noise_is_refused_before_any_update_and_what_differed_is_named():
    net = Assembled(["in an array"])
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(PMHError, match="differs from a plain one, in the loss, the gradient of 'backbone"):
        fit(net, still())
    torch.testing.assert_close(net.state_dict(), before, atol=0, rtol=0)


def test_state_that_differs_is_named_even_if_the_loss_is_the_same():
    class Counting(Net):
        def training_step(self, batch, batch_idx):
            self.counter[0] = 0
            loss = super().training_step(batch, batch_idx)
            self.rows_seen = int(self.counter[0])
            return loss

        def forward(self, x):
            self.counter[0] += len(x)
            return super().forward(x)

    net = Counting()
    net.counter = np.zeros(1)
    with pytest.raises(PMHError, match="differs from a plain one, in 'rows_seen'"):
        fit(net, still())


def test_the_check_leaves_alone_a_steps_iterator_its_closures_and_its_class():
    def reading(base, *arguments):
        seen = []

        class Reading(base):
            steps = 0

            def training_step(self, batch, batch_idx):
                seen.append(batch_idx)
                Reading.steps += 1
                self.last_batch = batch
                return super().training_step(next(self.extra) if self.extra else batch, batch_idx)

        return Reading(*arguments), seen

    for has_iterator in (False, True):
        (found, seen), (expected, _) = reading(Net), reading(ByHand, "mixed")
        for net in (found, expected):
            net.extra = iter([rows(8, seed) for seed in range(8)]) if has_iterator else None
        with pytest.warns(PMHWarning, match="could not be checked") if has_iterator else nullcontext():
            assert_same_training(fit(found, exact()), fit(expected))
        assert (seen, found.steps) == ([0, 1, 2, 3] * 2, 8)


@schemes
def test_under_real_noise_the_second_pass_starts_from_the_state_that_the_first_found(scheme):
    def by_hand(net, x, y):
        start = copy.deepcopy(net.backbone[1].target)
        first = net.backbone(wobble(x) if scheme == "mixed" else x)
        moved, net.backbone[1].target = net.backbone[1].target, start
        second = net.backbone(x if scheme == "mixed" else wobble(x))
        net.backbone[1].target = moved
        penalty = squared_distance(first, second.detach() if scheme == "mixed" else second)
        return F.cross_entropy(net.head(first), y) + 0.7 * penalty

    def with_momentum(net):
        torch.manual_seed(0)
        net.backbone[1] = Momentum("assigned")
        return net

    assert_same_training(fit(with_momentum(Net()), exact(scheme)), fit(with_momentum(written_out(by_hand))))


def test_an_encoder_may_keep_its_input():
    class Keeping(Net):
        def forward(self, x):
            self.last_input = x
            return super().forward(x)

    assert_same_training(fit(Keeping(), exact()), fit(ByHand("mixed")))


def test_a_hook_that_only_watches_fires_once_a_step_after_the_first(capsys):
    def announce(module, inputs, output):
        print(net.global_step, end=" ")

    net = Net()
    net.backbone[0].register_forward_hook(announce)
    assert_same_training(fit(net, exact()), fit(ByHand("mixed")))
    assert [step for step in capsys.readouterr().out.split() if step != "0"] == list("1234567")


@schemes
def test_a_hook_whose_store_the_model_reads_is_not_silenced(scheme):
    class Reading(Net):
        def __init__(self):
            super().__init__()
            self.store = {}
            self.backbone[2].register_forward_hook(self.keep)

        def keep(self, module, inputs, output):
            self.store["features"] = output

        def forward(self, x):
            self.backbone(x)
            return self.head(self.store["features"])

    net = Reading()
    net(rows(8)[0])
    assert_same_training(fit(net, exact(scheme)), fit(ByHand(scheme)))


def test_a_write_that_only_the_second_pass_makes_stops_training():
    class Sneaky(Net):
        def forward(self, x):
            if self.global_step == 2 and not torch.is_grad_enabled():
                self.evaluations += 1
            return super().forward(x)

    net = Sneaky()
    net.register_buffer("evaluations", torch.zeros(()))
    with pytest.raises(PMHError, match="wrote into 'evaluations'"):
        fit(net, exact())


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_made_in_the_step_carries_nothing_of_ours(copier):
    net, copies = (
        written_out(lambda net, x, y: copies.append(copier(net.backbone)) or net.backbone(x).square().mean()),
        [],
    )
    fit(net, exact(encoder="backbone"))
    assert len(copies) == 8
    assert vars(copies[-1]).keys() == vars(Net().backbone).keys()
    assert not torch.equal(copies[1](rows(2)[0]), net.backbone(rows(2)[0]))


def test_a_parametrised_encoder_can_be_copied_in_the_step():
    net, copies = written_out(lambda net, x, y: copies.append(copy.deepcopy(net.layer)) or net.layer(x).std()), []
    net.layer = nn.utils.parametrizations.weight_norm(nn.Linear(6, 4))
    fit(net, exact(encoder="layer"))
    assert vars(copies[-1]).keys() == vars(net.layer).keys()


@schemes
def test_an_encoder_may_store_its_results_in_the_dict_that_it_is_given(scheme):
    class Filling(Net):
        def forward(self, batch):
            batch["logits"] = super().forward(batch["x"])

        def training_step(self, batch, batch_idx):
            self(batch := {"x": batch[0], "y": batch[1]})
            return F.cross_entropy(batch["logits"], batch["y"])

    assert_same_training(fit(Filling(), exact(scheme)), fit(ByHand(scheme)))


@schemes
@pytest.mark.parametrize("kind", ["list", "object", "in place"])
def test_a_cache_argument_is_filled_once_and_read_as_it_was(kind, scheme):
    class Cache:
        def __init__(self):
            self.past = torch.ones(1, 6)

    def extended(cache, x):
        if kind == "list":
            cache.append(x.detach())
            return len(cache)
        if kind == "object":
            cache.past = torch.cat([cache.past, torch.ones(1, 6)])
            return len(cache.past)
        return float(cache.past.add_(1).mean())

    class Caching(Net):
        def forward(self, x, cache):
            return super().forward(x * extended(cache, x) / 2)

        def training_step(self, batch, batch_idx):
            cache = [batch[0]] if kind == "list" else Cache()
            return F.cross_entropy(self(batch[0], cache), batch[1]) * extended(cache, batch[0]) / 3

    assert_same_training(fit(Caching(), exact(scheme)), fit(ByHand(scheme)))


@schemes
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_adjacency_is_neither_perturbed_nor_cut(layout, scheme):
    links = torch.rand(8, 8).round()

    class Graph(Net):
        def forward(self, adjacency, x):
            return self.head(adjacency @ self.backbone(x))

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(links.to_sparse(layout=layout), batch[0]), batch[1])

    def by_hand(net, x, y):
        clean, moved = links @ net.backbone(x), links @ net.backbone(wobble(x))
        penalty = squared_distance(clean.detach() if scheme == "mixed" else clean, moved)
        return F.cross_entropy(net.head(moved if scheme == "mixed" else clean), y) + 0.7 * penalty

    assert_same_training(fit(Graph(), exact(scheme)), fit(written_out(by_hand)), 1e-4)


def test_sparse_features_are_refused_with_a_way_out():
    net, (x, y) = written_out(lambda net, x, y: F.cross_entropy(net(x.to_sparse()), y)), rows(8)
    with pytest.raises(PMHError, match=r"no dense floating-point input.*x \(sparse\).*`inject`"):
        fit(net, exact(), data=batches((x, y)))
    fit(net, exact(inject="backbone.0"), data=batches((x, y)))


@schemes
def test_a_batch_norm_subclass_shares_the_statistics_of_what_it_normalised(scheme):
    class OfSomeColumns(nn.BatchNorm1d):
        def forward(self, x, *, first):
            return torch.cat([super().forward(x[:, :first]), x[:, first:]], dim=1)

    class Halves(nn.Module):
        def __init__(self, is_subclass):
            super().__init__()
            self.norm = (OfSomeColumns if is_subclass else nn.BatchNorm1d)(4)

        def forward(self, x):
            if isinstance(self.norm, OfSomeColumns):
                return self.norm(x, first=4)
            return torch.cat([self.norm(x[:, :4]), x[:, 4:]], dim=1)

    found, expected = (fit(Net(Halves(kind)), exact(scheme, fraction=0.5)).state_dict() for kind in (True, False))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("teacher", ["itself", "a copy"])
def test_a_pass_without_gradient_may_come_first_at_another_size(teacher):
    def guessing(base, *arguments):
        class Guessing(base):
            def training_step(self, batch, batch_idx):
                with torch.no_grad():
                    labels = (self if teacher == "itself" else self.teacher)(batch[0][:, None]).argmax(-1)[:, 0]
                return super().training_step((batch[0], labels), batch_idx)

        net = Guessing(*arguments)
        if teacher != "itself":
            net.teacher = copy.deepcopy(nn.Sequential(net.backbone, net.head))
            net.student = nn.Sequential(net.backbone, net.head)
            net.forward = lambda x: net.student(x)
        return net

    options = {} if teacher == "itself" else {"layers": "backbone", "encoder": "student"}
    assert_same_training(fit(guessing(Net), exact(**options)), fit(guessing(ByHand, "mixed")))


@schemes
def test_the_penalty_is_taken_on_the_named_layers_that_were_not_dropped(scheme):
    class Blocks(nn.ModuleList):
        def outputs(self, x):
            return [x := block(x) for block in self if torch.rand(()) < 0.5]

        def forward(self, x):
            return [x, *self.outputs(x)][-1]

    def by_hand(net, x, y):
        state = torch.get_rng_state()
        clean = net.backbone[1].outputs(start := net.backbone[0](x))
        torch.set_rng_state(state)
        moved = net.backbone[1].outputs(moved_start := net.backbone[0](wobble(x)))
        loss = F.cross_entropy(net.head([moved_start, *moved][-1] if scheme == "mixed" else [start, *clean][-1]), y)
        pairs = [(a.detach() if scheme == "mixed" else a, b) for a, b in zip(clean, moved, strict=True)]
        return loss + 0.7 * sum(squared_distance(*pair) for pair in pairs) / max(len(pairs), 1)

    def with_blocks(net):
        torch.manual_seed(0)
        net.backbone = nn.Sequential(nn.Linear(6, 8), Blocks(nn.Linear(8, 8) for _ in range(3)))
        return net

    data = loader(96)
    found = fit(with_blocks(Net()), exact(scheme, layers="backbone.1.*"), data=data)
    assert_same_training(found, fit(with_blocks(written_out(by_hand)), data=data))


@pytest.mark.parametrize("options", [{}, {"scheme": "paired"}, {"scheme": "paired", "penalty": "exact"}])
@pytest.mark.parametrize("zero_rows", [slice(0, None, 4), slice(None)])
def test_features_of_exactly_zero_leave_the_weights_small(zero_rows, options):
    net, (x, y) = Net(lr=0.02), rows(8)
    x[zero_rows] = 0
    for layer in net.backbone[::2]:
        nn.init.zeros_(layer.bias)
    fit(net, PMHCallback(Isotropic(0.1), ramp=0, fraction=1, **options), data=batches((x, y)), max_epochs=4)
    assert weights(net).abs().max() < 3
