"""The ways in which people write ``training_step`` and their batches."""

import copy
import io
import pickle
from collections import namedtuple
from dataclasses import dataclass

import lightning as L
import pytest
import torch
from lightning.pytorch import demos
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import SumMetric

from pmh_lightning import GeometryMonitor, PMHCallback
from pmh_lightning.errors import PMHError, PMHWarning
from pmh_lightning.nuisance import Isotropic, Transform
from tests.callbacks.test_schemes import schemes, written_out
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


class Wrapped(Net):
    """Holds its layers in one submodule, ``model``."""

    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(self.backbone, self.head)
        del self.backbone, self.head

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.model(batch[0])


CALLS = {
    "self(x)": Net,
    "self.model(x)": Wrapped,
    "self.forward(x)": lambda: written_out(lambda net, x, y: F.cross_entropy(net.forward(x), y)),
    "self(x=x)": lambda: written_out(lambda net, x, y: F.cross_entropy(net(x=x), y)),
    "backbone, head": lambda: written_out(lambda net, x, y: F.cross_entropy(net.head(net.backbone(x)), y)),
    "a dict": lambda: written_out(lambda net, x, y: {"loss": F.cross_entropy(net(x), y), "labels": y}),
}


@schemes
@pytest.mark.parametrize("call", CALLS)
def test_the_encoder_and_its_features_are_found_however_the_step_calls_them(call, scheme):
    assert_same_training(fit(CALLS[call](), exact(scheme)), fit(ByHand(scheme)))


def test_a_method_can_be_the_encoder_and_is_suggested_when_only_a_first_layer_is_seen():
    class Backbone(nn.Sequential):
        def forward_features(self, x):
            return self[2](self[1](self[0](x)))

    def net():
        net = written_out(lambda net, x, y: F.cross_entropy(net.head(net.backbone.forward_features(x)), y))
        net.backbone = Backbone(*net.backbone)
        return net

    assert_same_training(fit(net(), exact(encoder="backbone.forward_features")), fit(ByHand("mixed")))
    lopsided = net()
    lopsided.backbone[2] = nn.Sequential(nn.Linear(8, 100), nn.Linear(100, 8))
    with pytest.warns(PMHWarning, match="encoder='backbone.forward_features'"):
        fit(lopsided, exact())


@schemes
def test_a_step_may_return_none(scheme):
    def skipping(base):
        class Skipping(base):
            def training_step(self, batch, batch_idx):
                if batch_idx == 0:
                    return None
                loss = super().training_step(batch, batch_idx)
                return None if batch_idx == 2 else loss

        return Skipping

    assert_same_training(fit(skipping(Net)(), exact(scheme)), fit(skipping(ByHand)(scheme)))


@pytest.mark.parametrize(
    "options", [{}, {"scheme": "paired"}, {"scheme": "paired", "task_mix": 0.5}, {"arm": "signal"}]
)
def test_the_modules_own_metrics_logs_and_lists_count_each_batch_once(options):
    class Counting(Net):
        def __init__(self):
            super().__init__()
            self.seen, self.outputs, self.steps = SumMetric(), [], 0

        def training_step(self, batch, batch_idx):
            self.seen.update(len(batch[0]))
            self.outputs.append(batch_idx)
            self.steps += 1
            self.log("rows", 8.0, on_step=False, on_epoch=True, reduce_fx="sum")
            return super().training_step(batch, batch_idx)

    net = fit(Counting(), exact(**options), max_epochs=1)
    assert (net.seen.compute(), net.outputs, net.steps) == (32, [0, 1, 2, 3], 4)
    assert net.trainer.callback_metrics["rows"] == 32


@schemes
def test_each_call_of_a_siamese_encoder_is_penalised_and_a_teachers_call_is_not(scheme):
    def siamese(net, x, y):
        with torch.no_grad():
            target = net.backbone(x)
        return F.mse_loss(net.head(net.backbone(x)), net.head(net.backbone(x.flip(1)) + target))

    def by_hand(net, x, y):
        target = net.backbone(x).detach()
        clean, perturbed = ([net.backbone(f(view)) for view in (x, x.flip(1))] for f in (torch.clone, wobble))
        seen, clean = (perturbed, [c.detach() for c in clean]) if scheme == "mixed" else (clean, clean)
        penalty = sum(map(squared_distance, clean, perturbed)) / 2
        return F.mse_loss(net.head(seen[0]), net.head(seen[1] + target)) + 0.7 * penalty

    assert_same_training(fit(written_out(siamese), exact(scheme)), fit(written_out(by_hand)))


@schemes
def test_noise_is_added_after_mixup(scheme):
    def mixing(base):
        class Mixup(base):
            def training_step(self, batch, batch_idx):
                share, order = torch.rand(()), torch.randperm(8)
                x, y = batch[0], F.one_hot(batch[1], 3).float()
                return super().training_step((x.lerp(x[order], share), y.lerp(y[order], share)), batch_idx)

        return Mixup

    assert_same_training(fit(mixing(Net)(), exact(scheme)), fit(mixing(ByHand)(scheme)))


@dataclass(frozen=True)
class Record:
    y: torch.Tensor
    weight: torch.Tensor
    x: torch.Tensor


Pair = namedtuple("Pair", "y x")
CONTAINERS = {
    "tuple": (lambda x, y: (x, y), lambda batch: batch),
    "named tuple": (lambda x, y: Pair(y, x), lambda batch: (batch.x, batch.y)),
    "dict": (lambda x, y: {"label": y, "image": x, "name": "a"}, lambda batch: (batch.pop("image"), batch["label"])),
    "dataclass": (lambda x, y: Record(y, torch.ones(8), x), lambda batch: (batch.x, batch.y)),
}


@schemes
@pytest.mark.parametrize("fraction", [1, 0.5])
@pytest.mark.parametrize("kind", CONTAINERS)
def test_an_encoder_may_take_the_whole_batch(kind, fraction, scheme):
    pack, unpack = CONTAINERS[kind]

    class TakesBatch(Net):
        def forward(self, batch):
            x, y = unpack(batch)
            return F.cross_entropy(super().forward(x), y)

        def training_step(self, batch, batch_idx):
            return self(batch)

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return copy.copy(batch)

    found = fit(TakesBatch(), exact(scheme, fraction=fraction), data=batches(*(pack(*batch) for batch in loader())))
    assert_same_training(found, fit(ByHand(scheme)) if fraction == 1 else fit(Net(), exact(scheme, fraction=fraction)))


def test_a_combined_loader_works():
    def joining(base):
        class Joining(base):
            def training_step(self, batch, batch_idx):
                return super().training_step([torch.cat(pair) for pair in zip(*batch.values(), strict=True)], batch_idx)

        return Joining

    def data():
        return CombinedLoader({"a": loader(), "b": loader(8, 4)}, "max_size_cycle")

    assert_same_training(fit(joining(Net)(), exact(), data=data()), fit(joining(ByHand)("mixed"), data=data()))


@schemes
@pytest.mark.parametrize(("count", "batch_size"), [(17, 8), (4, 1)])
def test_batches_of_one_row_work(scheme, count, batch_size):
    data = loader(count, batch_size)
    assert_same_training(fit(Net(), exact(scheme), data=data), fit(ByHand(scheme), data=data))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(zip(*rows(), strict=True))


@pytest.mark.parametrize("length", [{"max_epochs": 2}, {"max_epochs": -1, "max_steps": 7}])
def test_a_stream_of_unknown_length_works(length):
    data = DataLoader(Stream(), 8)
    assert_same_training(fit(Net(), exact(), data=data, **length), fit(ByHand("mixed"), data=data, **length))


def test_a_share_of_a_run_of_unknown_length_is_refused_but_the_default_ramp_works():
    with pytest.raises(PMHError, match=r"length is unknown\. Give a number of steps"):
        fit(Net(), exact(ramp=0.5), data=DataLoader(Stream(), 8))
    history = History()
    fit(Net(), PMHCallback(Isotropic(0.1)), history, data=DataLoader(Stream(), 8))
    assert 0 == history["weight"][0] < history["weight"][-1] < 0.01  # a few steps into a ramp of 2,000


def test_rows_that_depend_on_each_other_are_never_cut_apart():
    class Centring(nn.Module):
        def forward(self, x):
            return x - x.mean(0)

    nuisance = Recorded(Isotropic(0.1))
    fit(Net(Centring()), PMHCallback(nuisance, fraction=0.5), max_epochs=1)
    assert [len(x) for x in nuisance.rows] == [8, 8]


@schemes
def test_an_encoder_may_change_its_input_in_place(scheme):
    def doubling(base):
        class Doubling(base):
            def __init__(self, *args):
                super().__init__(*args)
                self.backbone.register_forward_pre_hook(lambda module, args: args[0] * 2)

        return Doubling

    class InPlace(Net):
        def forward(self, x):
            return super().forward(x.mul_(2))

    assert_same_training(fit(InPlace(), exact(scheme)), fit(doubling(ByHand)(scheme)))


@schemes
@pytest.mark.filterwarnings("ignore:The penalty has been exactly zero")
def test_what_forward_stores_or_logs_is_the_users_pass_and_not_ours(scheme):
    class Variational(Net):
        def __init__(self):
            super().__init__()
            self.activations = {}
            self.backbone[0].register_forward_hook(lambda module, args, output: self.activations.update(first=output))

        def forward(self, x):
            self.log("rows", float(len(x)), on_step=False, on_epoch=True, reduce_fx="sum", batch_size=1)
            features = self.backbone(x)
            self.backbone.divergence = features.square().mean()
            return self.head(features)

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + self.backbone.divergence + self.activations["first"].std()

    net = fit(Variational(), PMHCallback(Isotropic(0), scheme=scheme))
    assert_same_training(net, fit(Variational()))
    assert net.trainer.callback_metrics["rows"] == 32


def test_a_moving_average_or_a_learned_temperature_is_not_taken_for_the_head():
    net = Wrapped()
    net.average, net.temperature = torch.optim.swa_utils.AveragedModel(net.model), nn.PReLU()
    assert_same_training(fit(net, exact()).model, fit(ByHand("mixed")))


@schemes
def test_each_batch_may_go_to_another_head(scheme):
    def two_heads(base):
        class TwoHeads(base):
            def training_step(self, batch, batch_idx):
                self._modules["head"] = self.heads[batch_idx % 2]
                return super().training_step(batch, batch_idx)

        net = TwoHeads(*([scheme] if base is ByHand else []))
        net.heads = nn.ModuleList([net.head, copy.deepcopy(net.head)])
        return net

    assert_same_training(fit(two_heads(Net), exact(scheme)), fit(two_heads(ByHand)))


def test_an_embedding_that_the_step_calls_itself_feeds_the_encoder():
    def embedding(base, *args):
        class Embedding(base):
            def training_step(self, batch, batch_idx):
                return super().training_step((self.embed(batch[1]), batch[1]), batch_idx)

        net = Embedding(*args)
        net.embed = nn.Embedding.from_pretrained(rows(3)[0], freeze=True)
        return net

    assert_same_training(fit(embedding(Net), exact()), fit(embedding(ByHand, "mixed")))


class Adversarial(Net):
    """The critic's loss comes first, and is computed from the backbone's output, detached."""

    def __init__(self, scheme=None, toggles=False):
        super().__init__()
        self.automatic_optimization, self.scheme, self.toggles = False, scheme, toggles

    def training_step(self, batch, batch_idx):
        x = batch[0]
        features, penalty = self.backbone(wobble(x) if self.scheme == "mixed" else x), 0
        if self.scheme is not None:
            other = self.backbone(x).detach() if self.scheme == "mixed" else self.backbone(wobble(x))
            penalty = 0.7 * squared_distance(features, other)
        losses = (lambda: self.head(features.detach()).square().mean(), lambda: penalty - self.head(features).mean())
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            if self.toggles:
                self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss())
            optimizer.step()
            if self.toggles:
                self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.head, self.backbone)]


@schemes
@pytest.mark.parametrize("toggles", [False, True])
def test_with_two_optimisers_the_penalty_reaches_the_encoders(scheme, toggles):
    assert_same_training(fit(Adversarial(None, toggles), exact(scheme)), fit(Adversarial(scheme, toggles)))


def test_a_frozen_backbone_can_have_the_penalty_on_its_head_or_wait_to_be_unfrozen():
    def frozen(net):
        net.backbone.requires_grad_(False)
        return net

    def by_hand(net, x, y):
        return F.cross_entropy(net(wobble(x)), y) + 0.7 * squared_distance(net(x).detach(), net(wobble(x)))

    assert_same_training(fit(frozen(Net()), exact(layers="head")), fit(frozen(written_out(by_hand))))

    class Unfreezing(L.Callback):
        def on_train_epoch_start(self, trainer, net):
            net.backbone.requires_grad_(trainer.current_epoch > 0)

    class Late(ByHand):
        def training_step(self, batch, batch_idx):
            return (ByHand if self.current_epoch else Net).training_step(self, batch, batch_idx)

    assert_same_training(fit(Net(), Unfreezing(), exact(warmup=4)), fit(Late("mixed"), Unfreezing()))


def test_a_separately_called_frozen_backbone_can_wait_to_be_unfrozen_too():
    class Unfreezing(L.Callback):
        def on_train_epoch_start(self, trainer, net):
            net.backbone.requires_grad_(trainer.current_epoch > 0)

    found = fit(CALLS["backbone, head"](), Unfreezing(), exact(warmup=4))
    assert_same_training(found, fit(Net(), Unfreezing(), exact(warmup=4)))


@pytest.mark.parametrize("second", ["mixed", "paired"])
@pytest.mark.parametrize("first", ["mixed", "paired"])
def test_two_callbacks_each_penalise_their_own_nuisance(first, second):
    """Each compares passes that differ in its δ alone. The first one's δ is drawn on the clean input."""
    constants = torch.randn(2, 6)

    def by_hand(net, x, y):
        active = [first == "mixed", second == "mixed"]
        features = net.backbone(x + torch.tensor(active).float() @ constants)
        loss = F.cross_entropy(net.head(features), y)
        for index in range(2):
            toggled = [on != (i == index) for i, on in enumerate(active)]
            other = net.backbone(x + torch.tensor(toggled).float() @ constants)
            loss = loss + 0.1 * squared_distance(features, other.detach() if active[index] else other)
        return loss

    history, options = History(), {"fraction": 1, "weight": 0.1, "ramp": 0, "normalize": False}
    callbacks = [
        PMHCallback(Transform(lambda x, shift=shift: x + shift), scheme=scheme, **options)
        for shift, scheme in zip(constants, (first, second), strict=True)
    ]
    assert_same_training(fit(Net(), *callbacks, history), fit(written_out(by_hand)))
    assert history.steps[-1]["pmh/penalty"] != history.steps[-1]["pmh_2/penalty"]


@pytest.mark.filterwarnings("ignore:The penalty has been exactly zero")
@pytest.mark.parametrize("inject", [None, "backbone.0"])
@pytest.mark.parametrize("silent_first", [False, True])
@schemes
@pytest.mark.parametrize("unit", ["rows", "batches"])
def test_one_callbacks_noise_does_not_leak_into_the_others_penalty(scheme, silent_first, inject, unit):
    silent = PMHCallback(Isotropic(0), scheme=scheme, fraction=0.5, unit=unit)
    loud = PMHCallback(Isotropic(1), fraction=0.5, inject=inject, unit=unit)
    history = History()
    fit(Net(nn.BatchNorm1d(8)), *((silent, loud) if silent_first else (loud, silent)), history)
    names = ("pmh", "pmh_2") if silent_first else ("pmh_2", "pmh")
    assert max(step[f"{names[0]}/penalty"] for step in history.steps) < 1e-10
    assert max(step[f"{names[1]}/penalty"] for step in history.steps) > 1e-2


def attribute_names(module):
    """Each submodule's hooks, and the methods that are set on the instance."""
    return [
        (
            [name for name in sorted(vars(part)) if callable(getattr(part, name))],
            {**part._forward_hooks, **part._forward_pre_hooks},
        )
        for part in module.modules()
    ]


class Failing(Net):
    def forward(self, x):
        if self.global_step == 2:
            raise KeyError("the user's bug")
        return super().forward(x)


class Skipping(Net):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 2 else None


@pytest.mark.parametrize("kind", [Net, Failing, Skipping])
def test_nothing_is_left_on_the_module_between_batches_after_fit_or_after_an_exception(kind):
    net = kind(nn.BatchNorm1d(8))
    before = attribute_names(net)

    class Inspector(L.Callback):
        def on_train_batch_start(self, *args):
            assert attribute_names(net) == before

        on_train_batch_end = on_validation_batch_end = on_train_batch_start

    fitted = trainer(Inspector(), exact(), GeometryMonitor(), Inspector())
    try:
        fitted.fit(net, loader(), loader())
    except KeyError:
        assert kind is Failing
    assert attribute_names(net) == before
    assert "training_step" not in vars(fitted.strategy)
    assert b"pmh_lightning" not in pickle.dumps(net)
    if kind is Net:
        torch.export.save(torch.export.export(net.eval(), (rows(4)[0],)), io.BytesIO())


def tokens():
    ids = torch.randint(50, (16, 9), generator=torch.Generator().manual_seed(0))
    return DataLoader(list(zip(ids[:, :-1], ids[:, 1:], strict=True)), 4)


@pytest.mark.parametrize(
    ("make", "data"),
    [
        (demos.BoringModel, lambda: None),
        (demos.DemoModel, lambda: DataLoader(torch.randn(16, 32), 4)),
        (demos.boring_classes.ManualOptimBoringModel, lambda: None),
        (lambda: demos.LightningTransformer(vocab_size=50), tokens),
        (lambda: demos.LightningLSTM(vocab_size=50), tokens),
    ],
)
def test_lightnings_demo_modules_train_with_the_defaults(make, data, monkeypatch):
    def train(**options):
        torch.manual_seed(0)
        module = make()
        monkeypatch.setattr(module, "prepare_data", lambda: None)  # it would download a corpus
        trainer(PMHCallback(Isotropic(0.5), **options), max_steps=8).fit(module, data())
        return weights(module)

    assert train().isfinite().all()
    assert not torch.equal(train(), train(weight=0))
