"""A mistake is named before the first optimiser step, and a penalty that does nothing says so."""

import logging

import pytest
import torch
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from pmh_lightning import GeometryMonitor, PMHCallback
from pmh_lightning.errors import PMHError, PMHWarning
from pmh_lightning.nuisance import Isotropic, Subspace, Transform
from tests.support import Net, batches, exact, fit, loader, rows, trainer, weights


def assert_refused(message, module, *callbacks, **options):
    before = weights(module)
    with pytest.raises(PMHError, match=message):
        fit(module, *callbacks, **options)
    assert torch.equal(weights(module), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arm": "mached"}, "Did you mean 'matched'. Valid choices: 'erm', 'augment'"),
        ({"scheme": "pair"}, "Did you mean 'paired'"),
        ({"fraction": 0}, "`fraction`: got 0, but it must be a finite number above 0 and at most 1"),
        ({"fraction": 25}, "`fraction`: got 25"),
        ({"weight": -1}, "weight"),
        ({"cap": 0}, "cap"),
        ({"warmup": 100.0}, "training steps, write 100"),
        ({"ramp": -1}, "ramp"),
        ({"stop_gradient": False}, "needs `scheme='paired'`"),
        ({"task_mix": 0.2}, "needs `scheme='paired'`"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message):
    with pytest.raises(PMHError, match=message):
        PMHCallback(Isotropic(0.1), **options)


def test_a_bare_function_is_not_a_nuisance():
    with pytest.raises(PMHError, match=r"Transform\(fn\)"):
        PMHCallback(lambda x: x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"layers": "backbon.2"},
            "no submodule matches 'backbon.2'. Did you mean 'backbone.2'. Valid choices: 'backbone', 'head'",
        ),
        ({"layers": "backbon.2", "arm": "erm"}, "no submodule matches"),
        ({"layers": []}, "the list is empty"),
        ({"encoder": "bakbone"}, "`encoder`: .* Did you mean 'backbone'"),
        ({"inject": "backbone.9"}, "`inject`: no submodule is named"),
        ({"inject": "input:z"}, "no dense floating-point input 'z'.*'input:x'"),
        ({"encoder": "backbone", "layers": "head"}, "'head' is not inside the encoder"),
        ({"inject": "backbone.2", "layers": "backbone.0"}, "δ cannot move it"),
        ({"layers": "unused"}, "'unused' is not called"),
        ({"warmup": 8}, "nothing would ever be perturbed"),
        ({"arm": "signal", "signal": torch.ones(1, 5)}, r"Valid shapes: \(1, 6\)"),
    ],
)
def test_names_and_settings_that_do_not_fit_the_module_are_refused(options, message):
    net = Net()
    net.unused = nn.Identity()
    assert_refused(message, net, PMHCallback(Isotropic(0.1), **options))


@pytest.mark.parametrize("options", [{}, {"arm": "isotropic"}, {"warmup": 4}])
def test_a_basis_of_the_wrong_size_is_refused_on_the_first_batch(options):
    assert_refused(r"\(2, 5\).*Valid shapes: \(2, 6\)", Net(), PMHCallback(Subspace(torch.ones(2, 5), 1), **options))


def test_an_encoder_that_the_step_never_calls_is_refused():
    net = Net()
    net.other = nn.Linear(6, 6)
    assert_refused("`training_step` does not call 'other'", net, exact(encoder="other"))


def test_the_choices_are_announced_once(caplog):
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    logger.addHandler(caplog.handler)
    try:
        fit(Net(nn.Dropout()), PMHCallback(Isotropic(0.1), fraction=0.25, unit="rows"))
    finally:
        logger.removeHandler(caplog.handler)
    assert [record.getMessage() for record in set(caplog.records) if "PMH" in record.getMessage()] == [
        "PMH (matched, mixed): the encoder is the module itself; δ is added to the input 'x'; "
        "φ is the input of 'head'. It takes 25% of the batches whole, since it draws random numbers, as dropout does."
    ]


@pytest.mark.parametrize("scheme", ["mixed", "paired"])
def test_a_frozen_backbone_has_no_gradient_path(scheme):
    net = Net()
    net.backbone.requires_grad_(False)
    assert_refused("no gradient path: nothing trainable comes before the input of 'head'", net, exact(scheme))


@pytest.mark.parametrize("how", ["frozen", "no_grad"])
def test_a_backbone_that_cannot_learn_is_not_passed_over_for_its_head(how):
    class Probe(Net):
        def training_step(self, batch, batch_idx):
            with torch.set_grad_enabled(how == "frozen"):
                features = self.backbone(batch[0])
            return F.cross_entropy(self.head(features), batch[1])

    net = Probe()
    net.backbone.requires_grad_(how != "frozen")
    assert_refused("no gradient path: the encoder, 'backbone', is frozen", net, exact())


def test_a_backbone_that_no_optimiser_holds_has_no_gradient_path():
    net = Net()
    net.configure_optimizers = lambda: torch.optim.SGD(net.head.parameters(), 0.1)
    assert_refused("give it to an optimiser", net, exact("paired"))
    with pytest.raises(PMHError, match="give it to an optimiser"):
        fit(net, exact("paired", warmup=2))


def test_one_number_cannot_be_normalised():
    net = Net()
    net.head = nn.Linear(8, 1)
    assert_refused("one number for each sample", net, PMHCallback(Isotropic(0.1), layers="head"))


def test_a_step_that_chains_single_layers_warns():
    class Chain(Net):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.head(self.backbone[2](self.backbone[0](batch[0]).tanh())), batch[1])

    with pytest.warns(PMHWarning, match="looks like a first layer"):
        fit(Chain(), exact())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused():
    net = Net()
    net.backbone = torch.jit.script(net.backbone)
    assert_refused("TorchScript", net, exact())


def test_checkpointing_that_would_lose_the_noise_or_the_statistics_is_refused():
    class Outside(Net):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.head(checkpoint(self.backbone, batch[0], use_reentrant=False)), batch[1])

    class Inside(Net):
        def forward(self, x):
            return self.head(checkpoint(self.backbone, x, use_reentrant=False))

    assert_refused("holds the whole checkpoint", Outside(), exact())
    assert_refused("Use `scheme='mixed'`", Inside(nn.BatchNorm1d(8)), exact("paired"))


def test_task_mix_is_refused_with_manual_optimisation_or_a_second_callback():
    assert_refused("a second PMHCallback", Net(), exact("paired", task_mix=0.5), exact())
    net = Net()
    net.automatic_optimization = False
    assert_refused("manual optimisation", net, exact("paired", task_mix=0.5))


def test_the_signal_arm_says_when_it_cannot_estimate_its_directions():
    assert_refused("Pass them as `signal`", Net(), exact(arm="signal"), data=batches(rows(8)))


@pytest.mark.parametrize("callback", [exact, GeometryMonitor])
def test_deepspeed_is_refused_by_name(callback):
    callback = callback()
    sharded = trainer(callback)
    # It cannot be constructed without its library.
    sharded._accelerator_connector.strategy = object.__new__(DeepSpeedStrategy)
    with pytest.raises(PMHError, match=r"does not support DeepSpeed.*strategy='ddp'"):
        callback.setup(sharded, Net(), "fit")


def test_a_penalty_that_is_not_finite_warns():
    with pytest.warns(PMHWarning, match="not finite"):
        fit(Net(), PMHCallback(Transform(torch.log), scheme="paired"))


def test_a_penalty_that_stays_zero_warns():
    with pytest.warns(PMHWarning, match="exactly zero"):
        fit(Net(), PMHCallback(Transform(lambda x: x), fraction=1))


@pytest.mark.parametrize("normalize", [False, True])
def test_collapsing_features_warn(normalize):
    class Collapsing(Net):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.03)

    callback = PMHCallback(Isotropic(1), scheme="paired", fraction=1, weight=1e4, cap=None, normalize=normalize)
    with pytest.warns(PMHWarning, match="collapsing"):
        fit(Collapsing(), callback, max_epochs=30)


def test_training_that_ends_within_the_warmup_warns():
    class Impatient(Net):
        def on_train_epoch_end(self):
            self.trainer.should_stop = True

    with pytest.warns(PMHWarning, match="had no effect"):
        fit(Impatient(), exact(warmup=0.5), max_epochs=10)


def test_a_short_resumed_fit_warns_of_no_effect_only_if_the_first_ended_within_the_warmup():
    class Impatient(Net):
        def on_train_epoch_end(self):
            self.trainer.should_stop = True

    def fit_one_epoch(warmup, path=None):
        """Of the two batches of each epoch, only the first epoch's first is due."""
        own = trainer(PMHCallback(Isotropic(0.1), fraction=0.01, warmup=warmup), max_epochs=10)
        own.fit(Impatient(), loader(16), ckpt_path=path, weights_only=True)
        own.save_checkpoint("last.ckpt")

    fit_one_epoch(warmup=0)
    fit_one_epoch(warmup=0, path="last.ckpt")  # a PMHWarning would be an error here
    for path in (None, "last.ckpt"):
        with pytest.warns(PMHWarning, match="had no effect"):
            fit_one_epoch(warmup=2, path=path)


def test_a_manual_step_that_bypasses_manual_backward_warns():
    class Bypassing(Net):
        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx).backward()
            self.optimizers().step()

    net = Bypassing()
    net.automatic_optimization = False
    with pytest.warns(PMHWarning, match="self.manual_backward|had no effect") as caught:
        fit(net, exact("paired"), data=loader(8))
    assert any("self.manual_backward" in str(warning.message) for warning in caught)


def test_an_encoder_with_a_generator_of_its_own_is_refused():
    class Noisy(Net):
        generator = torch.Generator()

        def forward(self, x):
            return super().forward(x + torch.randn(x.shape, generator=self.generator))

    assert_refused("other features when it is run twice.*generator of its own", Noisy(), exact())


def test_lazy_layers_that_the_first_step_did_not_size_are_refused():
    net = Net()
    net.spare = nn.LazyLinear(3)
    with pytest.raises(PMHError, match="Run one batch through it first"):
        fit(net, exact())
