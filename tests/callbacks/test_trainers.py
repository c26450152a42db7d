"""Trainer settings and Lightning's own callbacks, against the same Trainer on a hand-written module."""

import subprocess
import sys

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    EarlyStopping,
    LearningRateFinder,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from pmh_lightning import GeometryMonitor, PMHCallback
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import Isotropic, Subspace, Transform
from tests.callbacks.test_schemes import schemes
from tests.callbacks.test_steps import CALLS, attribute_names
from tests.support import (
    QUIET,
    ByHand,
    History,
    Net,
    assert_same_training,
    exact,
    fit,
    loader,
    trainer,
    weights,
    wobble,
)


def scaled_fp16():
    """``precision="16-mixed"``, which Lightning would turn into bf16 on a CPU."""
    return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))}


SETTINGS = {
    "accumulation": (lambda: {"accumulate_grad_batches": 3}, 2e-6),
    "clipping": (lambda: {"gradient_clip_val": 0.1}, 2e-6),
    "16-mixed": (scaled_fp16, 5e-4),
    "bf16-mixed": (lambda: {"precision": "bf16-mixed"}, 2e-3),
    "bf16-true": (lambda: {"precision": "bf16-true"}, 4e-3),
    "64-true": (lambda: {"precision": "64-true"}, 1e-12),
    "max_steps": (lambda: {"max_epochs": -1, "max_steps": 6}, 2e-6),
    "fast_dev_run": (lambda: {"fast_dev_run": 4}, 2e-6),
    "barebones": (lambda: {"barebones": True}, 2e-6),
    "weight averaging": (lambda: {"callbacks": [WeightAveraging()]}, 2e-6),
    "swa": (lambda: {"callbacks": [StochasticWeightAveraging(0.05, swa_epoch_start=1)], "max_epochs": 3}, 2e-6),
}


def fit_under(setting, module, *callbacks):
    options = SETTINGS[setting][0]()
    return fit(module, *options.pop("callbacks", []), *callbacks, **options)


@schemes
@pytest.mark.parametrize("setting", SETTINGS)
def test_training_equals_a_hand_written_module_under(setting, scheme):
    tolerance = SETTINGS[setting][1]
    found = fit_under(setting, Net(), exact(scheme))
    assert_same_training(found, fit_under(setting, ByHand(scheme)), tolerance)
    assert (weights(found) - weights(fit_under(setting, Net(), exact(scheme, weight=0)))).abs().max() > 1.5 * tolerance


@pytest.mark.filterwarnings("ignore:The penalty has been exactly zero")
@schemes
@pytest.mark.parametrize("setting", ["16-mixed", "bf16-mixed", "bf16-true"])
def test_batch_norm_is_replayed_in_half_precision(setting, scheme):
    def penalties(sigma):
        history = History()
        fit_under(setting, Net(nn.BatchNorm1d(8)), PMHCallback(Isotropic(sigma), scheme=scheme), history)
        return sum(history["penalty"])

    assert penalties(0) < 0.01 * penalties(0.3)


@pytest.mark.gpu
@schemes
@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-5), ("16-mixed", 1e-3), ("bf16-mixed", 4e-3)])
def test_training_equals_a_hand_written_module_on_a_gpu(precision, tolerance, scheme):
    options = {"accelerator": "cuda", "devices": 1, "precision": precision}
    assert_same_training(fit(Net(), exact(scheme), **options), fit(ByHand(scheme), **options), tolerance)


@schemes
def test_an_lbfgs_closure_sees_the_penalty_and_the_same_noise_at_every_evaluation(scheme):
    def with_lbfgs(net):
        net.configure_optimizers = lambda: torch.optim.LBFGS(net.parameters(), lr=0.3, max_iter=3)
        return net

    found = fit(with_lbfgs(Net()), exact(scheme), precision="64-true", max_steps=2)
    assert_same_training(found, fit(with_lbfgs(ByHand(scheme)), precision="64-true", max_steps=2), 1e-9)
    draws = []
    noise = Transform(lambda x: x + (draws.append(torch.rand(())) or draws[-1]))
    fit(with_lbfgs(Net()), PMHCallback(noise, scheme=scheme), max_steps=1)
    assert len(draws) > 3
    assert len(set(map(float, draws[-3:]))) == 1


class CountingBackend:
    """Compiles as ``aot_eager`` does, and counts the graphs and their runs."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = self.runs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


def compiled(net, how, backend):
    if how == "module":
        return torch.compile(net, backend=backend)
    if how == "submodule":
        net.backbone = torch.compile(net.backbone, backend=backend, fullgraph=True)
    else:
        net.compile(backend=backend)
    return net


@pytest.mark.parametrize("how", ["module", "submodule", "in place"])
@pytest.mark.parametrize(
    ("scheme", "run_before", "unit"),
    [("mixed", False, "batches"), ("mixed", True, "rows"), ("paired", True, "batches")],
)
def test_a_compiled_module_trains_as_an_uncompiled_one_and_stays_compiled(how, scheme, run_before, unit):
    backend, net = CountingBackend(), Net(nn.BatchNorm1d(8))
    model = compiled(net, how, backend)
    if run_before:
        state = {name: value.clone() for name, value in net.state_dict().items()}
        fit(model, max_steps=2)
        net.load_state_dict(state)
    names, backend.runs = attribute_names(net), 0

    def callback():
        return exact(scheme, fraction=0.5, layers="backbone.[13]", unit=unit)

    fit(model, callback(), max_epochs=4)
    assert_same_training(net, fit(Net(nn.BatchNorm1d(8)), callback(), max_epochs=4), 2e-5)
    assert backend.runs >= 15
    assert backend.graphs <= 6
    assert not run_before or attribute_names(net) == names


@pytest.mark.parametrize("call", ["self(x)", "backbone, head"])
def test_inductor_with_the_default_layers_equals_a_hand_written_module(call):
    torch.compiler.reset()
    net = CALLS[call]()
    fit(torch.compile(net), exact())
    assert_same_training(net, fit(ByHand("mixed")), 1e-5)


@pytest.mark.filterwarnings("ignore:The penalty has been exactly zero")
def test_dropout_is_replayed_in_a_compiled_module():
    torch.compiler.reset()
    history = History()
    fit(torch.compile(Net(nn.Dropout(0.3))), PMHCallback(Isotropic(0), fraction=1), history)
    assert max(history["penalty"]) == 0


def test_a_whole_module_compiled_with_fullgraph_is_refused():
    torch.compiler.reset()
    with pytest.raises(PMHError, match="fullgraph"):
        fit(torch.compile(Net(), backend="eager", fullgraph=True), exact())


def test_the_monitor_measures_a_compiled_module():
    def measure(module):
        return trainer(GeometryMonitor()).validate(module, loader(), verbose=False)[0]

    assert measure(compiled(Net(), "module", CountingBackend())) == pytest.approx(measure(Net()), rel=1e-4)


@pytest.mark.parametrize("finder", ["rate", "batch size"])
def test_after_a_finder_training_equals_a_hand_written_module(finder):
    def train(net, *callbacks):
        net.batch_size = 8
        net.train_dataloader = lambda: loader(batch_size=net.batch_size)
        net.val_dataloader = loader
        if finder == "rate":
            search = LearningRateFinder(num_training_steps=20, update_attr=False)
        else:
            search = BatchSizeFinder(max_trials=2, steps_per_trial=1)
        trainer(search, *callbacks).fit(net)
        return net

    found = train(Net(), exact(), GeometryMonitor())
    assert_same_training(found, train(ByHand("mixed")))


def test_early_stopping_and_checkpoints_can_follow_the_logged_values(tmp_path):
    best = ModelCheckpoint(tmp_path, monitor="val/drift")
    fitted = trainer(
        exact(),
        GeometryMonitor(),
        EarlyStopping("pmh/penalty", min_delta=10, patience=2),
        best,
        max_epochs=50,
        enable_checkpointing=True,
    )
    fitted.fit(net := Net(), loader(), loader())
    assert_same_training(net, fit(ByHand("mixed"), max_epochs=3))
    assert 0 < best.best_model_score <= fitted.callback_metrics["val/drift"]


def test_fit_can_be_called_again_with_the_same_trainer_or_the_same_callback():
    def noisy():
        return PMHCallback(Isotropic(0.3), ramp=6, seed=1)

    callback, net = noisy(), Net()
    fitted = trainer(callback, max_epochs=1)
    fitted.fit(net, loader())
    fitted.fit_loop.max_epochs = 2
    fitted.fit(net, loader())
    assert_same_training(net, fit(Net(), noisy()), 0)
    assert_same_training(fit(Net(), callback), net, 0)


@pytest.mark.parametrize("arm", ["matched", "wrong", "signal"])
def test_a_resumed_run_is_bit_identical_even_under_another_global_seed(arm, tmp_path):
    def callbacks():
        first = PMHCallback(Subspace(torch.eye(6)[:2], 0.5), arm=arm, fraction=0.3, warmup=0.1, ramp=0.6)
        return first, PMHCallback(Isotropic(0.1), scheme="paired")

    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    straight = fit(Net(nn.BatchNorm1d(8)), *callbacks(), saver, max_epochs=4, enable_checkpointing=True)
    torch.manual_seed(99)
    resumed = Net(nn.BatchNorm1d(8))
    trainer(*callbacks(), max_epochs=4).fit(resumed, loader(), ckpt_path=tmp_path / "epoch=1.ckpt", weights_only=True)
    torch.testing.assert_close(resumed.state_dict(), straight.state_dict(), atol=0, rtol=0)


def test_a_checkpoint_loads_with_weights_only_and_without_this_package(tmp_path):
    net = fit(Net(), exact(arm="signal"))
    net.trainer.save_checkpoint(tmp_path / "model.ckpt")
    program = (
        "import sys, torch; checkpoint = torch.load(sys.argv[1], weights_only=True);"
        "assert 'pmh_lightning' not in sys.modules;"
        "print(checkpoint['callbacks']['PMHCallback[pmh]']['format'], *checkpoint['state_dict'])"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "model.ckpt"], text=True)
    assert printed.split() == ["4", *Net().state_dict()]


def test_state_from_a_newer_release_is_refused():
    with pytest.raises(PMHError, match="Upgrade"):
        exact().load_state_dict({"format": 5})


def test_the_pytorch_lightning_namespace_works():
    class Legacy(pytorch_lightning.LightningModule):
        forward, training_step = Net.forward, Net.training_step
        validation_step, configure_optimizers = Net.validation_step, Net.configure_optimizers

    net, source = Legacy(), Net()
    net.backbone, net.head, net.lr = source.backbone, source.head, source.lr
    fitted = pytorch_lightning.Trainer(callbacks=[exact(), GeometryMonitor()], accelerator="cpu", max_epochs=2, **QUIET)
    fitted.fit(net, loader(), loader())
    assert_same_training(net, fit(ByHand("mixed")))
    assert fitted.callback_metrics["val/drift"] > 0


def test_everything_shows_in_tensorboard_at_lightnings_own_steps(tmp_path):
    class Logging(Net):
        def training_step(self, batch, batch_idx):
            self.log("own", 1.0)
            return super().training_step(batch, batch_idx)

    logger = TensorBoardLogger(tmp_path)
    fitted = trainer(
        exact(), GeometryMonitor(Transform(wobble)), logger=logger, log_every_n_steps=2, accumulate_grad_batches=2
    )
    fitted.fit(Logging(), loader(), loader())
    fitted.test(fitted.lightning_module, loader(), verbose=False)
    events = EventAccumulator(logger.log_dir).Reload()
    geometry = {f"{stage}/{name}" for stage in ("val", "test") for name in ("tdi", "drift", "layout_tdi")}
    assert {"pmh/penalty", "pmh/weight", "pmh/share"} | geometry <= set(events.Tags()["scalars"])
    assert [event.step for event in events.Scalars("pmh/penalty")] == [event.step for event in events.Scalars("own")]


def test_a_callback_given_by_the_module_works():
    class Configuring(Net):
        def configure_callbacks(self) -> L.Callback:
            return exact()

    assert_same_training(fit(Configuring()), fit(ByHand("mixed")))
