import pytest
import torch
from torch import nn

from pmh_lightning import GeometryMonitor, PMHCallback
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import Isotropic, Subspace, Transform
from tests.callbacks.test_steps import Wrapped
from tests.metrics.test_metrics import numpy_drift, scipy_layout
from tests.support import Net, assert_same_training, batches, loader, rows, trainer, wobble


@pytest.mark.parametrize("stage", ["val", "test"])
def test_drift_and_layout_are_those_of_the_whole_set_in_eval_mode(stage):
    net, (x, y) = Net(nn.BatchNorm1d(8), nn.Dropout()), rows(30)
    measuring = trainer(GeometryMonitor(Transform(wobble)))
    (logged,) = (measuring.validate if stage == "val" else measuring.test)(net, loader(30), verbose=False)
    with torch.no_grad():
        clean, perturbed = net.eval().backbone(x), net.backbone(wobble(x))
    assert logged[f"{stage}/drift"] == pytest.approx(numpy_drift(clean, perturbed), rel=1e-5)
    assert logged[f"{stage}/layout_tdi"] == pytest.approx(scipy_layout(clean, y), rel=1e-5)
    assert logged["accuracy"] == pytest.approx((net(x).argmax(1) == y).float().mean().item())


def test_tdi_of_a_linear_encoder_is_its_closed_form():
    net = Net()
    net.backbone = nn.Linear(6, 8, bias=False)
    (logged,) = trainer(GeometryMonitor(tdi_sigma=0.05)).validate(net, loader(8000, 1000), verbose=False)
    assert logged["val/tdi"] == pytest.approx(0.05**2, rel=0.05)  # σ²‖W‖² / ‖W‖², as x ~ N(0, I)


def test_the_monitor_does_not_change_training_and_can_share_a_nuisance_with_it():
    nuisance = Subspace(torch.eye(6)[:2], 0.3)

    def train(*callbacks):
        torch.manual_seed(0)
        trainer(PMHCallback(nuisance), *callbacks).fit(net := Net(nn.Dropout()), loader(shuffle=True), loader())
        return net

    assert_same_training(train(GeometryMonitor(nuisance)), train(), 0)


def test_each_loader_and_each_monitor_has_its_own_values():
    monitors = GeometryMonitor(Transform(wobble)), GeometryMonitor(Isotropic(0))
    measuring = trainer(*monitors)
    measuring.validate(Net(), [loader(8), loader(32)], verbose=False)
    for index, count in enumerate((8, 32)):
        (alone,) = trainer(GeometryMonitor(Transform(wobble))).validate(Net(), loader(count), verbose=False)
        assert measuring.callback_metrics[f"val/drift/dataloader_idx_{index}"] == pytest.approx(alone["val/drift"])
        assert measuring.callback_metrics[f"val/drift_2/dataloader_idx_{index}"] == 0


def test_layout_is_left_out_without_classes_unless_they_were_asked_for():
    x, y = rows(8)
    (logged,) = trainer(GeometryMonitor()).validate(Wrapped(), batches((x, y.float(), y)), verbose=False)
    assert set(logged) == {"val/tdi", "val/drift"}
    (logged,) = trainer(GeometryMonitor(labels="2")).validate(Wrapped(), batches((x, y.float(), y)), verbose=False)
    assert logged["val/layout_tdi"] == pytest.approx(scipy_layout(Net().backbone(x).detach(), y), rel=1e-5)
    for labels, message in (("1", "one integer class"), ("label", "holds no tensor 'label'")):
        with pytest.raises(PMHError, match=message):
            trainer(GeometryMonitor(labels=labels)).validate(Wrapped(), batches((x, y.float())))


def test_a_misspelt_layer_is_found_before_training_and_an_idle_step_is_refused():
    with pytest.raises(PMHError, match="Did you mean 'backbone'"):
        trainer(GeometryMonitor(layers="backbon")).fit(Net(), loader())

    class Idle(Net):
        def validation_step(self, batch, batch_idx):
            pass

    with pytest.raises(PMHError, match="`validation_step` passes tensors to no submodule"):
        trainer(GeometryMonitor()).validate(Idle(), loader())
