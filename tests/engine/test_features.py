"""With no argument, φ is what the loss's own heads take. Each case is compared with hand-written training."""

from itertools import pairwise

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pmh_lightning.errors import PMHError
from tests.support import assert_same_training, batches, exact, fit, rows, squared_distance, weights, wobble


class Step(L.LightningModule):
    """``loss(net, batch)`` is the user's step. With ``phi``, the penalty under ``moved`` is written out as well."""

    def __init__(self, make, loss, phi=None, moved=lambda batch: (wobble(batch[0]), *batch[1:])):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.loss, self.phi, self.moved = make(), loss, phi, moved

    def training_step(self, batch):
        if self.phi is None:
            return self.loss(self.net, batch)
        moved = self.moved(batch)
        pairs = list(zip(*(_listed(self.phi(self.net, each)) for each in (batch, moved)), strict=True))
        return self.loss(self.net, moved) + 0.7 * sum(squared_distance(a.detach(), b) for a, b in pairs) / len(pairs)

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.05)


def _listed(features):
    return features if isinstance(features, list) else [features]


def assert_as_by_hand(make, loss, phi, data=None, callback=exact, atol=2e-6, **by_hand):
    data = batches(*(data or [rows(8, seed) for seed in range(2)]))
    expected = fit(Step(make, loss, phi, **by_hand), data=data, max_epochs=1)
    assert_same_training(fit(Step(make, loss), callback(), data=data, max_epochs=1), expected, atol)
    assert (weights(fit(Step(make, loss), data=data, max_epochs=1)) - weights(expected)).abs().max() > 10 * atol


def network(forward, **layers):
    """A function that makes a module out of ``forward`` and the functions that make its layers."""

    def make():
        net = type("Network", (nn.Module,), {"forward": forward})()
        for name, layer in layers.items():
            setattr(net, name, layer())
        return net

    return make


def stack(*widths):
    """Linear layers with a tanh between them."""
    pairs = list(pairwise(widths))
    return lambda: nn.Sequential(*[part for pair in pairs for part in (nn.Linear(*pair), nn.Tanh())][:-1])


def of_all(net, batch):
    return sum(F.cross_entropy(logits, batch[1] % logits.shape[1]) for logits in net(batch[0]))


def of_logits(net, batch):
    return F.cross_entropy(net(*batch[:-1]), batch[-1])


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("first", "second"), [((8, 3), (8, 5, 2)), ((8, 5, 2), (8, 5, 5, 2)), ((8, 2), (8, 2))])
def test_two_heads_share_the_features_where_their_branches_part(first, second, order):
    def forward(net, x):
        h = net.body(x).tanh()
        return (net.first(h), net.second(Reversed.apply(h)))[::order]

    make = network(forward, body=stack(6, 8, 8), first=stack(*first), second=stack(*second))
    assert_as_by_hand(make, of_all, lambda net, batch: net.body(batch[0]).tanh())


def test_a_discriminator_that_looks_like_the_main_branch_is_known_by_its_reversed_gradient():
    def forward(net, x):
        h = net.body(x)
        return net.b(net.a(Reversed.apply(h)).tanh()), net.c(h)

    make = network(forward, body=stack(6, 8, 8), a=stack(8, 4), b=stack(4, 2), c=stack(8, 2))
    assert_as_by_hand(make, of_all, lambda net, batch: net.body(batch[0]))


@pytest.mark.parametrize(("name", "order"), [("side", 1), ("aux", 1), ("aux", -1)])
def test_an_auxiliary_classifier_does_not_draw_the_features_to_itself(name, order):
    def forward(net, x):
        early = net.early(x)
        return (net.head(net.late(early)), getattr(net, name)(early))[::order]

    make = network(forward, early=stack(6, 8), late=stack(8, 8, 7), head=stack(7, 3), **{name: stack(8, 4, 3)})
    assert_as_by_hand(make, of_all, lambda net, batch: net.late(net.early(batch[0])))


def test_a_probe_on_detached_features_is_no_head():
    def forward(net, x):
        logits = net.head(net.body(x))
        return logits, net.probe(logits.detach())

    make = network(forward, body=stack(6, 8, 8), head=stack(8, 3), probe=stack(3, 4, 3))
    assert_as_by_hand(make, of_all, lambda net, batch: net.body(batch[0]))


def test_a_teacher_inside_the_encoder_is_no_head():
    def forward(net, x):
        logits = net.head(net.body(x))
        with torch.no_grad():
            taught = net.teacher(x)
        return F.mse_loss(logits, taught)

    make = network(forward, body=stack(6, 8, 8), head=stack(8, 3), teacher=stack(6, 9, 9, 9, 3))
    assert_as_by_hand(make, lambda net, batch: net(batch[0]), lambda net, batch: net.body(batch[0]))


def test_an_output_that_the_loss_does_not_use_has_no_say():
    def forward(net, x):
        h = net.body(x)
        return {"spare": net.spare(h), "logits": net.head(net.neck(h))}

    make = network(forward, body=stack(6, 8), neck=stack(8, 7), head=stack(7, 3), spare=stack(8, 4, 4))
    assert_as_by_hand(
        make, lambda net, b: F.cross_entropy(net(b[0])["logits"], b[1]), lambda net, b: net.neck(net.body(b[0]))
    )


def test_of_several_outputs_the_features_are_the_one_that_a_head_outside_takes():
    def forward(net, x):
        h = net.body(x)
        return net.head(h), h

    def loss(parts, batch):
        logits, h = parts["inner"](batch[0])
        return F.cross_entropy(logits, batch[1]) + parts["outer"](h).square().mean()

    inner = network(forward, body=stack(6, 8, 8), head=stack(8, 3))
    assert_as_by_hand(
        lambda: nn.ModuleDict({"inner": inner(), "outer": nn.Linear(8, 2)}),
        loss,
        lambda parts, batch: parts["inner"].body(batch[0]),
    )


@pytest.mark.parametrize("kind", ["peft", "dora", "own"])
def test_an_adapter_on_the_head_is_part_of_the_head(kind):
    peft = pytest.importorskip("peft")
    own = network(lambda net, h: net.base(h) + net.low(h), base=stack(8, 3), low=stack(8, 2, 3))
    plain = network(
        lambda net, x: net.head(net.body(x)), body=stack(6, 8, 8), head=own if kind == "own" else stack(8, 3)
    )
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, use_dora=kind == "dora")
    make = plain if kind == "own" else lambda: peft.get_peft_model(plain(), config)
    assert_as_by_hand(make, of_logits, lambda net, batch: net.body(batch[0]))


def test_a_linear_path_beside_the_network_is_not_its_head():
    make = network(
        lambda net, x: net.head(net.deep(x)) + net.wide(x), deep=stack(6, 8, 8), head=stack(8, 3), wide=stack(6, 3)
    )
    assert_as_by_hand(make, of_logits, lambda net, batch: net.deep(batch[0]))


@pytest.mark.parametrize("is_projected", [False, True])
def test_an_encoder_that_ends_in_a_residual_block_gives_its_output(is_projected):
    def forward(net, x):
        h = net.stem(x)
        return F.gelu((net.skip(h) if is_projected else h) + net.block(h))

    make = network(forward, stem=stack(6, 3), block=stack(3, 8, 3), skip=stack(3, 3))
    assert_as_by_hand(make, of_logits, lambda net, batch: net(batch[0]))


def test_a_head_may_be_a_bare_product():
    def body(net, x):
        h = net.stem(x)
        return net.norm(h + net.block(h))

    make = network(
        lambda net, x: body(net, x) @ net.table.weight.T,
        stem=stack(6, 8),
        block=stack(8, 5, 8),
        norm=lambda: nn.LayerNorm(8),
        table=lambda: nn.Embedding(3, 8),
    )
    assert_as_by_hand(make, of_logits, lambda net, batch: body(net, batch[0]))


def test_an_encoder_that_passes_its_values_through_numpy_keeps_its_last_layer_as_the_head():
    def body(net, x):
        return net.body(torch.from_numpy(x.numpy().copy()))

    make = network(lambda net, x: net.head(body(net, x)), body=stack(6, 8, 8), head=stack(8, 3))
    assert_as_by_hand(make, of_logits, lambda net, batch: body(net, batch[0]))


def test_features_that_the_model_selects_by_their_values_are_refused_and_an_earlier_layer_works():
    def forward(net, x):
        h = net.body(x)
        return net.head(h[h[:, 0] > h[:, 0].mean()])

    make, data = network(forward, body=stack(6, 8, 8), head=stack(8, 3)), [rows(64)]

    def loss(net, batch):
        return net(batch[0]).square().mean()

    with pytest.raises(PMHError, match=r"in one pass and .* Pass an earlier layer, such as the backbone, as `layers`"):
        fit(Step(make, loss), exact(), data=batches(*data))
    assert_as_by_hand(make, loss, lambda net, b: net.body(b[0]), data, lambda: exact(layers="net.body"))
