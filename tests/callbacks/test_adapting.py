"""``PMHCallback(unlabelled=deployment)``."""

import logging

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from pmh_lightning import PMH, PMHCallback
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import Isotropic
from pmh_lightning.training.adapting.head import Head, class_confusion, lack_of_information
from pmh_lightning.training.adapting.rebalancing import rebalancing_weights
from tests.support import Net, assert_same_training, fit, loader, rows, trainer, weights

STILL = Isotropic(0.0)
FIELD = 2 + rows(40, seed=3)[0]


def blobs(count, shares=(1, 1, 1), offset=0.0, seed=0):
    generator = torch.Generator().manual_seed(seed)
    y = torch.tensor(shares).float().multinomial(count, replacement=True, generator=generator)
    return torch.randn(count, 6, generator=generator) + 3 * torch.eye(6)[y] + offset * torch.arange(6.0).cos(), y


def normalised():
    return Net(nn.BatchNorm1d(8))


def accuracy(module, x, y):
    return float((module.eval()(x).argmax(dim=1) == y).float().mean())


def on_blobs(module, *callbacks, shares=(1, 1, 1)):
    return fit(module, *callbacks, data=DataLoader(TensorDataset(*blobs(640, shares)), 32), max_epochs=5)


def test_the_default_wins_back_what_a_shift_takes():
    scored = blobs(1000, offset=4, seed=2)
    adapted = on_blobs(normalised(), PMHCallback(unlabelled=blobs(200, offset=4, seed=1)[0]))
    assert accuracy(on_blobs(normalised()), *scored) < 0.7
    assert accuracy(adapted, *scored) > 0.92


@pytest.mark.parametrize("make", [Net, normalised])
@pytest.mark.parametrize(("source", "deployment"), [((1, 1, 1), (19, 4, 1)), ((19, 4, 1), (19, 4, 1))])
def test_other_class_shares_or_uneven_ones_cost_little(make, source, deployment):
    scored = blobs(2000, deployment, seed=2)
    adapted = on_blobs(make(), PMHCallback(unlabelled=blobs(300, deployment, seed=1)[0]), shares=source)
    assert accuracy(adapted, *scored) > accuracy(on_blobs(make(), shares=source), *scored) - 0.03


def test_a_shift_that_comes_with_other_class_shares_is_won_back_too():
    scored = blobs(2000, (1, 4, 19), offset=4, seed=2)
    adapted = on_blobs(normalised(), PMHCallback(unlabelled=blobs(300, (1, 4, 19), offset=4, seed=1)[0]))
    assert accuracy(on_blobs(normalised()), *scored) < 0.5
    assert accuracy(adapted, *scored) > 0.85


def test_a_step_adds_the_class_confusion_of_the_deployment_at_the_losss_own_scale():
    one = FIELD[:1].repeat(20, 1)  # so that every drawn batch is the same

    class Summed(Net):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0]), batch[1], reduction="sum")

    class ByHand(Summed):
        def training_step(self, batch, batch_idx):
            p = (self(one[:8]) / 2.5).softmax(dim=1)
            confusion = F.normalize(p.T @ p, p=1, dim=1)
            return super().training_step(batch, batch_idx) + 8 * (confusion.sum() - confusion.trace()) / 3

    callback = PMHCallback(STILL, unlabelled=one, adapt=True, arm="augment", ramp=0)
    assert_same_training(fit(Summed(lr=0.01), callback), fit(ByHand(lr=0.01)))


def test_the_losses_are_skadas_and_scipys():
    mcc_loss = pytest.importorskip("skada.deep.losses").mcc_loss
    from scipy import stats

    logits, shares = 3 * torch.randn(16, 5), torch.tensor([0.4, 0.3, 0.1, 0.1, 0.1])
    assert class_confusion(logits).item() == pytest.approx(mcc_loss(logits, T=2.5).item(), rel=0.02)
    p = logits.softmax(dim=1)
    expected = stats.entropy(p, axis=1).mean() + stats.entropy(p.mean(dim=0), shares)
    assert lack_of_information(logits, shares).item() == pytest.approx(expected, rel=1e-5)


def test_every_checkpoint_holds_the_deployments_statistics_also_of_a_layer_after_the_encoder():
    class InParts(Net):
        def __init__(self):
            super().__init__(nn.BatchNorm1d(8), lr=0.0)
            self.neck, self.unused = nn.BatchNorm1d(8, affine=False), nn.BatchNorm1d(3, affine=False)

        def training_step(self, batch, batch_idx):
            logits = self.head(self.neck(self.backbone(batch[0])))
            self.unused(logits + 5)
            return F.cross_entropy(logits, batch[1])

    saver, field = ModelCheckpoint("saved"), 10 + rows(200, seed=3)[0]
    callback = PMHCallback(STILL, unlabelled=field, adapt=True, arm="augment")
    module = fit(InParts(), saver, callback, data=loader(32 * 24, 32), enable_checkpointing=True, max_epochs=2)
    saved = torch.load(saver.best_model_path, weights_only=True)["state_dict"]
    torch.testing.assert_close(saved["backbone.1.running_mean"], module.backbone[0](field).mean(0), atol=0.3, rtol=0.02)
    torch.testing.assert_close(saved["neck.running_var"], torch.ones(8), atol=0.1, rtol=0)
    assert saved["unused.running_mean"].min() > 4  # the deployment's pass ends before it, so it follows the source


class Regressor(Net):
    def __init__(self):
        super().__init__(nn.BatchNorm1d(8), lr=0.03)
        self.head = nn.Linear(8, 1)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0])[:, 0], batch[0][:, 0])


def test_a_regression_does_not_lose_a_deployments_other_mean(caplog):
    field = rows(200, seed=3)[0] * torch.tensor([0.3, 1, 1, 1, 1, 1]) + torch.eye(6)[0]
    with caplog.at_level(logging.INFO):
        module = fit(Regressor(), PMHCallback(unlabelled=field), data=loader(640, 32), max_epochs=5)
    assert module.eval()(field).mean().item() == pytest.approx(1, abs=0.2)
    assert "not a classifier's" in caplog.text


@pytest.mark.parametrize("batch_size", [2, 16])
def test_an_absolute_error_behind_a_new_head_of_zeros_is_not_taken_for_a_classifiers(batch_size):
    class Absolute(Regressor):
        def training_step(self, batch, batch_idx):
            return F.l1_loss(self(batch[0])[:, 0], batch[0][:, 0])

    nn.init.zeros_((module := Absolute()).head.weight)
    (run := trainer(PMHCallback(unlabelled=FIELD), max_epochs=1)).fit(module, loader(32, batch_size))
    assert "pmh/penalty" in run.callback_metrics
    assert "pmh/confusion" not in run.callback_metrics


Y = torch.arange(16) % 4
LOSSES = {
    "cross-entropy": (4, lambda z: F.cross_entropy(z, Y), Head(4, False, 1.0)),
    "scaled": (4, lambda z: F.nll_loss(z.log_softmax(1), Y) / 1000, Head(4, False, 0.001)),
    "smoothed": (4, lambda z: F.cross_entropy(z, Y, label_smoothing=0.1), Head(4, False, 0.9)),
    "one logit": (1, lambda z: F.binary_cross_entropy_with_logits(z[:, 0], Y % 2.0), Head(2, False, 1.0)),
    "squared error of ones and zeros": (1, lambda z: F.mse_loss(z[:, 0], Y % 2.0), Head()),
    "absolute error": (1, lambda z: F.l1_loss(z[:, 0], Y.float()), Head()),
    "several labels": (4, lambda z: F.binary_cross_entropy_with_logits(z, F.one_hot(Y).float()), Head()),
    "a normalised embedding": (64, lambda z: (F.layer_norm(z, [64]) * torch.randn(16, 64)).mean(), Head()),
}


@pytest.mark.parametrize(("width", "loss", "expected"), LOSSES.values(), ids=LOSSES)
def test_the_gradient_says_whether_outputs_are_classes(width, loss, expected):
    outputs = (0.5 * torch.randn(16, width)).requires_grad_()
    found = Head.of(outputs, *torch.autograd.grad(16 * loss(outputs), outputs))
    assert (found.classes, found.is_dense) == (expected.classes, expected.is_dense)
    assert found.scale == pytest.approx(expected.scale, rel=0.05)


def test_classes_of_pixels_are_known_as_such():
    outputs = torch.randn(2, 3, 4, 4, requires_grad=True)
    found = Head.of(outputs, *torch.autograd.grad(F.cross_entropy(outputs, torch.randint(3, (2, 4, 4))), outputs))
    assert (found.classes, found.is_dense) == (3, True)


def test_the_weights_give_a_deployment_the_sources_shares():
    x, y = blobs(4000, (8, 3, 1))
    found = rebalancing_weights(3 * x[:, :3], 3 * x[:, :3], torch.full((3,), 1 / 3))  # these are Bayes's logits
    torch.testing.assert_close(y.bincount(found).float() / found.sum(), torch.full((3,), 1 / 3), atol=0.04, rtol=0)


def test_a_resumed_training_equals_an_unbroken_one():
    def trained(path=None):
        module, saver = normalised(), ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
        callback = PMHCallback(unlabelled=FIELD, seed=0)
        trainer(callback, saver, enable_checkpointing=True).fit(module, loader(8 * 30), ckpt_path=path)
        return module.state_dict()

    torch.testing.assert_close(trained(), trained("saved/epoch=0.ckpt"), atol=0, rtol=0)


def test_an_own_loop_adapts_as_the_callback_does():
    module, data = normalised(), loader(8 * 30)
    pmh, optimizer = PMH(module, steps=30, loader=data, unlabelled=FIELD, seed=0), module.configure_optimizers()
    for batch in data:
        optimizer.zero_grad()
        pmh.loss(lambda batch: module.training_step(batch, 0), batch).backward()
        optimizer.step()
    expected = fit(normalised(), PMHCallback(unlabelled=FIELD, seed=0), data=data, max_epochs=1)
    torch.testing.assert_close(module.state_dict(), expected.state_dict())
    assert pmh.metrics["pmh/confusion"] > 0


def test_the_deployments_labels_are_not_read():
    x, y = rows(40, seed=3)
    first, second = (fit(normalised(), PMHCallback(unlabelled=TensorDataset(x, z), seed=0)) for z in (y, 0 * y - 1))
    assert_same_training(first, second, atol=0)


def test_the_control_arms_take_away_the_penalty_and_then_everything():
    found = {arm: fit(normalised(), PMHCallback(unlabelled=FIELD, arm=arm)) for arm in ("matched", "augment", "erm")}
    assert_same_training(found["erm"], fit(normalised()), atol=0)
    assert not torch.equal(weights(found["matched"]), weights(found["augment"]))
    means = {arm: module.backbone[1].running_mean for arm, module in found.items()}
    assert (means["augment"] - means["matched"]).norm() < (means["augment"] - means["erm"]).norm() / 10


@pytest.mark.parametrize("options", [{"unlabelled": FIELD[:10]}, {"unlabelled": FIELD, "adapt": False}])
def test_too_few_samples_or_a_refusal_leave_the_statistics_to_the_source(options):
    found, plain = (
        module.backbone[1].running_mean for module in (fit(normalised(), *c) for c in ([PMHCallback(**options)], []))
    )
    torch.testing.assert_close(found, plain, atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, "there is nothing to adapt to"),
        (FIELD[:1], "it needs 2 or more samples"),
        ([(FIELD[:8],), (FIELD[8:],)], "a stream or a list of batches"),
        (FIELD[:, :5], r"shape \(5,\).* \(6,\)"),
        (FIELD.index_fill(0, torch.tensor(3), torch.nan), "a sample holds NaN"),
    ],
)
def test_mistakes_are_refused_before_a_weight_moves(given, message):
    module = Net()
    with pytest.raises(PMHError, match=message):
        fit(module, PMHCallback(unlabelled=given, adapt=True))
    assert_same_training(module, Net(), atol=0)
