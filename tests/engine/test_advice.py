"""Each refusal of a model names ways out. Every one of them is followed here, and must give a penalty that trains."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from pmh_lightning import PMHCallback
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import AtTokens, Isotropic
from tests.engine.test_checks import Counting
from tests.support import EXACT, Net, batches, fit, rows, weights


class Set:
    """A module, as the function that makes it, and the arguments of the callback."""

    def __init__(self, make, nuisance=None, **options):
        self.make, self.nuisance, self.options = make, nuisance or Isotropic(0.3), options

    def trained(self, **changes):
        torch.manual_seed(0)
        _GENERATOR.bit_generator.state = np.random.default_rng(0).bit_generator.state
        callback = PMHCallback(self.nuisance, seed=0, **EXACT | self.options | changes)
        return weights(fit(self.make(), callback, data=batches(*(rows(8, seed) for seed in range(3))), max_epochs=1))


@dataclass
class Refusal:
    message: str
    refused: Set
    ways_out: list


def net(*between, step=None, forward=None, change=None, **layers):
    """A function that makes a ``Net`` with another step, ``forward`` or further layers."""

    def make():
        methods = {"forward": forward} if forward else {}
        if step:
            methods["training_step"] = lambda self, batch, batch_idx: F.cross_entropy(step(self, batch[0]), batch[1])
        module = type("Changed", (Net,), methods)(*between)
        for name, layer in layers.items():
            setattr(module, name, layer())
        if change:
            change(module)
        return module

    return make


def apart(self, x):
    return self.head(self.backbone(x))


def freeze(module):
    module.backbone.requires_grad_(False)


def unfreeze_last(module):
    module.backbone[0].requires_grad_(False)


def optimise_head(module):
    module.configure_optimizers = lambda: torch.optim.SGD(module.head.parameters(), 0.1)


def from_integers(self, x):
    return self.head(self.backbone(self.scale(x.float())))


def with_own_noise(self, x):
    return self.head(self.backbone(x + torch.from_numpy(_GENERATOR.random(x.shape)).float()))


def checkpointed(self, x):
    return self.head(checkpoint(self.backbone, x, use_reentrant=False))


def reentrant(self, x):
    return self.head(checkpoint(self.backbone, x, use_reentrant=True))


def by_either_name(self, x=None, other=None):
    return self.head(self.backbone(other if x is None else x))


def with_names_in_turn(self, x):
    return self(other=x) if self.global_step else self(x)


def with_layers_in_turn(self, x):
    return self.head(self.backbone(x) if self.global_step else self.extra(self.backbone(x)))


def in_blocks(self, x):
    for block in self.blocks:
        x = block(x)
    return self.head(self.backbone(x))


def writing(how):
    def forward(self, x):
        if self.global_step == 1 and not torch.is_grad_enabled():
            how(self)
        return apart(self, x)

    return net(forward=forward, change=lambda module: module.register_buffer("count", torch.zeros(())))


def from_ids(self, x):
    return self.head(self.backbone(self.table((x > 0).long())).mean(1))


class KeepsCountInTensor(Counting):
    def __init__(self):
        super().__init__()
        self.calls = torch.zeros(1)


class Layers(Net):
    def features(self, x):
        return self.backbone[2](self.backbone[0](x).tanh())

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.head(self.features(batch[0])), batch[1])


def lazy(is_sized):
    def change(module):
        if is_sized:
            module.spare(torch.zeros(1, 2))

    return net(spare=lambda: nn.LazyLinear(3), change=change)


_GENERATOR = np.random.default_rng(0)
INTEGERS = net(step=lambda self, x: self((3 * x).long()), forward=from_integers, scale=lambda: nn.LayerNorm(6))
NOISY = net(forward=with_own_noise)
FROZEN, FROZEN_APART = net(change=freeze), net(step=apart, change=freeze)
NARROW = net(forward=lambda self, x: self.one(self.backbone(x)) * torch.arange(3), one=lambda: nn.Linear(8, 1))
BLOCKS = net(forward=in_blocks, blocks=lambda: nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 6)]))
NAMES = net(step=with_names_in_turn, forward=by_either_name)
TURNS = net(forward=with_layers_in_turn, extra=lambda: nn.Linear(8, 8))
IDS = net(forward=from_ids, table=lambda: nn.Embedding(2, 6))
NORMED = net(nn.BatchNorm1d(8), forward=checkpointed)

REFUSALS = {
    "no input": Refusal(
        "Pass the submodule whose output should get δ as `inject`, or an `encoder` that starts after it",
        Set(INTEGERS),
        [Set(INTEGERS, inject="scale"), Set(INTEGERS, encoder="backbone")],
    ),
    "no such input": Refusal("'input:x'", Set(Net, inject="input:z"), [Set(Net, inject="input:x")]),
    "no such submodule": Refusal("write 'input:NAME'", Set(Net, inject="x"), [Set(Net, inject="input:x")]),
    "a list of layers": Refusal(r"write 'blocks\.\*'", Set(BLOCKS, layers="blocks"), [Set(BLOCKS, layers="blocks.*")]),
    "features before δ": Refusal(
        "Pass a later layer as `layers`, or an earlier place as `inject`",
        Set(Net, inject="backbone.2", layers="backbone.0"),
        [Set(Net, inject="backbone.2", layers="head"), Set(Net, inject="input:x", layers="backbone.0")],
    ),
    "δ at the end": Refusal(
        "Pass an earlier place as `inject`",
        Set(Net, encoder="backbone", inject="backbone"),
        [Set(Net, encoder="backbone", inject="backbone.0")],
    ),
    "outside the encoder": Refusal(
        "Pass a submodule that holds it as `encoder`, or leave `encoder` out",
        Set(Net, encoder="backbone", layers="head"),
        [Set(Net, encoder="", layers="head"), Set(Net, layers="head")],
    ),
    "an encoder that is not called": Refusal(
        "Pass the submodule or method that it does call, or leave `encoder` out",
        Set(net(step=apart), encoder="forward"),
        [Set(net(step=apart), encoder="backbone"), Set(net(step=apart))],
    ),
    "layers that are called one by one": Refusal(
        "Pass a method that runs them as `encoder`, or call them from one module's `forward`",
        Set(Layers, layers=["backbone.0", "backbone.2"]),
        [
            Set(Layers, layers=["backbone.0", "backbone.2"], encoder="features"),
            Set(Net, layers=["backbone.0", "backbone.2"]),
        ],
    ),
    "a frozen encoder": Refusal(
        "Unfreeze some of it. Or run it .* pass the head as `layers`. Or, .* pass the head as `encoder`",
        Set(FROZEN_APART),
        [Set(net(step=apart, change=unfreeze_last)), Set(FROZEN, layers="head"), Set(FROZEN_APART, encoder="head")],
    ),
    "no optimiser": Refusal(
        "give it to an optimiser, or pass a later layer, such as the head, as `layers`",
        Set(net(change=optimise_head)),
        [Set(Net), Set(net(change=optimise_head), layers="head")],
    ),
    "a reentrant checkpoint": Refusal(
        "use `use_reentrant=False`", Set(net(forward=reentrant)), [Set(net(forward=checkpointed))]
    ),
    "a checkpoint around the encoder": Refusal(
        "Pass a module or method that holds the whole checkpoint as `encoder`",
        Set(net(step=checkpointed)),
        [Set(net(forward=checkpointed), encoder="forward")],
    ),
    "δ inside a checkpoint": Refusal(
        "a place before the checkpoint as `inject`",
        Set(net(forward=checkpointed), inject="backbone.0"),
        [Set(net(forward=checkpointed), inject="input:x")],
    ),
    "BatchNorm inside a checkpoint": Refusal(
        "Use `scheme='mixed'`", Set(NORMED, scheme="paired"), [Set(NORMED, scheme="mixed")]
    ),
    "a derivative through a checkpoint": Refusal(
        "Use `penalty='difference'`",
        Set(net(forward=checkpointed), penalty="jvp"),
        [Set(net(forward=checkpointed), penalty="difference")],
    ),
    "one number": Refusal(
        "Pass a wider layer as `layers`, or pass `normalize=False`",
        Set(NARROW, layers="one", normalize=True),
        [Set(NARROW, layers="backbone", normalize=True), Set(NARROW, layers="one", normalize=False)],
    ),
    "a generator of its own": Refusal(
        "Pass the part of it that does neither as `encoder`", Set(NOISY), [Set(NOISY, encoder="backbone")]
    ),
    "state in an array": Refusal(
        "Keep it in a tensor or an attribute, or pass a part without such effects as `encoder`",
        Set(Counting),
        [Set(KeepsCountInTensor), Set(Counting, encoder="backbone")],
    ),
    "a write in the second pass": Refusal(
        "assign a new tensor to the attribute",
        Set(writing(lambda module: module.count.add_(1))),
        [Set(writing(lambda module: setattr(module, "count", module.count + 1)))],
    ),
    "an input that changes its name": Refusal(
        "Pass a submodule that every call runs as `inject`", Set(NAMES), [Set(NAMES, inject="backbone.0")]
    ),
    "a layer that stops running": Refusal(
        "Name layers that every call runs", Set(TURNS, layers="extra"), [Set(TURNS, layers="backbone")]
    ),
    "tokens without an embedding": Refusal(
        "Pass the name of one as `inject`",
        Set(IDS, AtTokens(Isotropic(0.3), [1]), inject="backbone.0"),
        [Set(IDS, AtTokens(Isotropic(0.3), [1]), inject="table")],
    ),
    "lazy layers": Refusal("Run one batch through it first", Set(lazy(False)), [Set(lazy(True))]),
    "TorchScript": Refusal(
        "Train the Python module",
        Set(net(change=lambda module: setattr(module, "backbone", torch.jit.script(module.backbone)))),
        [Set(Net)],
    ),
}


@pytest.mark.filterwarnings("ignore:It could not be checked.*two plain steps")  # the generator still draws, outside
@pytest.mark.parametrize("name", REFUSALS)
def test_the_advice_of_a_refusal_works(name):
    refusal = REFUSALS[name]
    with pytest.raises(PMHError, match=refusal.message):
        refusal.refused.trained()
    for way_out in refusal.ways_out:
        assert (way_out.trained() - way_out.trained(weight=1e-9)).abs().max() > 1e-4
