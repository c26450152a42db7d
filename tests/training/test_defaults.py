"""The default settings: the staggered rows, and the weight that sets itself."""

import io
from contextlib import redirect_stdout

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pmh_lightning import PMH, PMHCallback
from pmh_lightning.nuisance import Isotropic, Transform
from pmh_lightning.training.balance import GradientReading
from pmh_lightning.training.settings import Arguments
from tests.support import History, Net, Recorded, assert_same_training, batches, fit, loader, rows, weights, wobble
from tests.training.oracle import DefaultsByHand, alignment

LAYERS = {"plain": [], "dropout": [nn.Dropout(0.3)], "batch norm": [nn.BatchNorm1d(8)]}


def defaults(**options):
    return PMHCallback(Transform(wobble), seed=0, **options)


def long_fit(module, *callbacks, **options):
    return fit(module, *callbacks, data=loader(8 * 32), max_epochs=1, **options)


@pytest.mark.parametrize("layers", LAYERS)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_defaults_train_as_written_by_hand(layers, accumulate):
    options = {"accumulate_grad_batches": accumulate}
    found = long_fit(Net(*LAYERS[layers]), defaults(), **options)
    assert_same_training(found, long_fit(DefaultsByHand(*LAYERS[layers]), **options), atol=2e-5)
    assert (
        weights(found) - weights(long_fit(Net(*LAYERS[layers]), defaults(arm="augment"), **options))
    ).abs().max() > 5e-4


class InOtherUnits(Net):
    def __init__(self, scale, offset=0.0):
        super().__init__(lr=0.1 / scale)
        self.scale, self.offset = scale, offset

    def training_step(self, batch, batch_idx):
        return self.scale * super().training_step(batch, batch_idx) + self.offset


@pytest.mark.parametrize("options", [{}, {"scheme": "paired"}, {"penalty": "jvp"}, {"unlabelled": rows(seed=3)[0]}])
def test_a_scaled_or_shifted_loss_trains_the_same(options):
    expected = long_fit(Net(), defaults(**options))
    for units in ((1e-3,), (1e3, -1e4)):
        assert_same_training(long_fit(InOtherUnits(*units), defaults(**options)), expected, atol=2e-5)
    assert (weights(expected) - weights(long_fit(Net(), defaults(weight=0, **options)))).abs().max() > 5e-4


def test_a_grad_scaler_and_its_overflows_leave_the_weight_alone():
    def weights_logged(scaler):
        model, found = Net(lr=0), []
        pmh, optimizer = PMH(model, Transform(wobble), steps=17, ramp=0, seed=0), model.configure_optimizers()
        for step, batch in enumerate(loader(8 * 17)):
            loss = pmh.loss(lambda batch: F.cross_entropy(model(batch[0]), batch[1]), batch)
            scaler(step, loss).backward()
            optimizer.zero_grad()
            found.append(float(pmh.metrics["pmh/weight"]))
        return found

    plain, scaled = weights_logged(lambda step, loss: loss), weights_logged(lambda step, loss: 1024 * loss)
    assert scaled == pytest.approx(plain, rel=1e-4)
    overflowing = weights_logged(lambda step, loss: loss * (torch.inf if step == 13 else 1))
    assert 0 < overflowing[16] < 10 * plain[16]


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("sigma", [1e-3, 0.1])
def test_the_penaltys_gradient_at_the_features_is_a_share_of_the_tasks_that_follows_their_spread(sigma, normalize):
    model, (x, y) = Net(nn.LayerNorm(8)), rows(256)
    pmh = PMH(model, Isotropic(sigma), steps=None, ramp=0, fraction=1, normalize=normalize)
    pmh.loss(lambda x: F.cross_entropy(model(x), y), x).backward()
    seen = []
    model.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    (both,) = torch.autograd.grad(pmh.loss(lambda x: F.cross_entropy(model(x), y), x), seen[0])
    (task,) = torch.autograd.grad(F.cross_entropy(model.head(seen[0]), y), seen[0])
    spread = float(seen[0].detach().var(dim=0).sum() / seen[0].detach().square().mean(dim=0).sum()) ** 0.5
    expected = spread * float(alignment(task, seen[0].detach())) / 16
    assert float((both - task).norm() / task.norm()) == pytest.approx(expected, rel=0.05)


def test_the_penalty_holds_back_while_the_loss_ignores_the_features():
    module = Net()
    nn.init.zeros_(module.head.weight.requires_grad_(False))
    assert_same_training(long_fit(module, defaults()).backbone, Net().backbone, atol=0)


@pytest.mark.parametrize("size", [1, 8])
def test_the_penalty_holds_back_while_all_samples_have_the_same_features_unless_there_is_only_one(size):
    x, y = rows(size)
    model, alike = Net(lr=0), x[:1].expand_as(x)
    pmh = PMH(model, Isotropic(0.1), steps=None, ramp=0, fraction=1, scheme="paired")
    for _ in range(2):
        pmh.loss(lambda x: F.cross_entropy(model(x), y), alike.clone()).backward()
    assert (float(pmh.metrics["pmh/share"]) > 1e-5) == (size == 1)


@pytest.mark.parametrize(("shape", "channels"), [((64, 2), 1), ((8, 50, 2), 2), ((8, 2, 16, 16), 1)])
@pytest.mark.parametrize(("read", "expected"), [(0, 1), (1, 1 / 8)])
def test_the_penalty_is_weaker_where_the_loss_reads_what_the_features_hardly_vary_in(shape, channels, read, expected):
    features = (torch.randn(shape).movedim(channels, -1) * torch.tensor([1, 0.01])).movedim(-1, channels)
    reading = GradientReading(normalize=True)
    reading.watch_features(features.requires_grad_())
    reading.watch_loss(loss := features.select(channels, read).square().sum())
    loss.backward()
    unweakened = features.grad.norm() * (features - features.mean(dim=0)).detach().norm()
    assert float(reading.sensitivity / unweakened) == pytest.approx(expected, rel=1e-3)


class ReadsTheLastState(Net):
    """The features are the LSTM's first output, which the loss does not use."""

    def __init__(self, scale):
        super().__init__(lr=0.1 / scale)
        torch.manual_seed(0)
        self.backbone, self.scale = nn.LSTM(2, 8, batch_first=True), scale

    def training_step(self, batch, batch_idx):
        _, (state, _) = self.backbone(batch[0].view(-1, 3, 2))
        return self.scale * F.cross_entropy(self.head(state[0]), batch[1])


@torch.backends.mkldnn.flags(enabled=False)
def test_features_that_the_loss_does_not_read_still_get_a_weight_without_units():
    found = long_fit(ReadsTheLastState(1), defaults(layers="backbone"))
    assert_same_training(long_fit(ReadsTheLastState(1e-3), defaults(layers="backbone")), found, atol=2e-5)
    assert (weights(found) - weights(long_fit(ReadsTheLastState(1), defaults(arm="augment")))).abs().max() > 5e-4


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


def test_manual_optimisation_and_a_compiled_model_get_the_same_weight():
    expected, compiled = long_fit(Net(), defaults()), Net()
    assert_same_training(long_fit(Manual(), defaults()), expected)
    assert_same_training(long_fit(torch.compile(compiled, backend="aot_eager"), defaults()), expected, atol=2e-5)


def test_two_callbacks_do_not_take_each_others_penalty_for_the_task():
    alone, together = History(), History()
    long_fit(Net(lr=0), defaults(scheme="paired", fraction=1), alone)
    long_fit(Net(lr=0), defaults(scheme="paired", fraction=1), PMHCallback(Isotropic(1), scheme="paired"), together)
    assert together["weight"] == pytest.approx(alone["weight"], rel=1e-4)


@pytest.mark.parametrize("layers", LAYERS)
@pytest.mark.parametrize("arm", ["matched", "augment"])
def test_a_quarter_of_every_batch_is_perturbed(layers, arm):
    nuisance = Recorded(Isotropic(0.1))
    fit(Net(*LAYERS[layers]), PMHCallback(nuisance, arm=arm))
    assert [len(x) for x in nuisance.rows] == [2] * 8


class TimeFirst(Net):
    """As many steps as sequences, so only a trial can tell that the first dimension does not hold samples."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(6, 8), nn.TransformerEncoderLayer(8, 2, 8, dropout=0.1))

    def training_step(self, batch, batch_idx):
        return self(batch[0]).square().mean()


def test_rows_that_are_not_samples_are_perturbed_as_whole_batches():
    nuisance = Recorded(Isotropic(0.1))
    fit(TimeFirst(), PMHCallback(nuisance), data=batches(*[(torch.randn(8, 8, 6),)] * 8), max_epochs=1)
    assert [len(x) for x in nuisance.rows] == [8, 8]


@pytest.mark.parametrize("layers", ["plain", "batch norm"])
def test_an_input_that_only_later_batches_have_changes_nothing(layers):
    class WithLateMask(Net):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0], torch.ones(8, 1) if batch_idx else None), batch[1])

        def forward(self, x, kept=None):
            return super().forward(x if kept is None else kept * x)

    found, expected = (long_fit(kind(*LAYERS[layers]), defaults()) for kind in (WithLateMask, Net))
    assert_same_training(found, expected, atol=2e-5)


def test_every_loop_has_the_callbacks_defaults():
    given = vars(Arguments(None))
    assert {"nuisance": None} | PMHCallback.__init__.__kwdefaults__ == given


@pytest.mark.parametrize("arm", ["matched", "augment"])
def test_only_the_first_batch_is_tried_more_than_once(arm):
    class Counting(Net):
        def training_step(self, batch, batch_idx):
            print(batch_idx, end=" ")
            return super().training_step(batch, batch_idx)

    with redirect_stdout(io.StringIO()) as output:
        fit(Counting(), defaults(arm=arm), max_epochs=1)
    assert output.getvalue().lstrip("0 ") == "1 2 3 "
