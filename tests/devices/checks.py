"""Each part of the package on the device that PMH_DEVICE names, against the CPU wherever no noise is drawn."""

import copy
import inspect
import os
import pickle

import pytest
import torch
from torch import nn

from pmh_lightning import GeometryMonitor, PMHCallback, adapters, callbacks, estimate, metrics, nuisance
from pmh_lightning.diagnosis import diagnose
from pmh_lightning.estimate import PGD, Estimated
from pmh_lightning.nuisance import InPixels, Isotropic, PerPosition, Subspace, Transform
from pmh_lightning.nuisance.base import innermost
from pmh_lightning.nuisance.controls import ARMS, nuisance_for_arm
from pmh_lightning.study import study
from tests.adapters.support import Encoder
from tests.callbacks.test_baselines import NUISANCE, TARGET, X, Y, with_sites
from tests.devices import simulated
from tests.support import (
    QUIET,
    ByHand,
    History,
    Net,
    assert_same_training,
    batches,
    exact,
    fit,
    loader,
    weights,
    wobble,
)

IS_SIMULATED = os.environ.get("PMH_DEVICE", "simulated") == "simulated"
DEVICE = simulated.install() if IS_SIMULATED else torch.device("cuda", 0)
THERE = {"accelerator": "auto", "devices": 1}

pytestmark = pytest.mark.filterwarnings("ignore:Preflight")


@pytest.fixture(autouse=True)
def _without_tf32(request, monkeypatch):
    """Only a comparison with the CPU's figures needs that. The other checks run at the device's default precision."""
    if "cpu" in request.node.originalname:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def moved(value):
    if isinstance(value, tuple | list):
        return type(value)(map(moved, value))
    return copy.deepcopy(value).to(DEVICE) if isinstance(value, torch.Tensor | nn.Module) else value


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-3, check_device=False)


class Sited(Net):
    def training_step(self, batch, batch_idx):
        assert batch[0].device == self.device
        self.trained_on = self.device.type
        return super().training_step(batch[:2], batch_idx)


@pytest.mark.skipif(not IS_SIMULATED, reason="it is about the simulation")
def test_the_simulated_device_is_as_strict_as_a_real_one():
    x, before = torch.ones(3, device=DEVICE), torch.get_rng_state()
    assert (x * torch.tensor(2.0) + torch.rand(3, device=DEVICE)).floor().tolist() == [2, 2, 2]
    assert torch.equal(torch.get_rng_state(), before)
    for refused in (lambda: x + torch.ones(3), x.double, x.numpy, lambda: x.normal_(generator=torch.Generator())):
        with pytest.raises((RuntimeError, TypeError), match="simulated device"):
            refused()


@pytest.mark.parametrize("scheme", ["mixed", "paired"])
def test_the_callback_equals_a_hand_written_module(scheme):
    found = fit(Sited(), exact(scheme), GeometryMonitor(), **THERE)
    assert found.trained_on == DEVICE.type
    assert_same_training(found, fit(ByHand(scheme)), 1e-4)


@pytest.mark.parametrize(
    "options",
    [{}, {"scheme": "paired"}, {"scheme": "paired", "task_mix": 0.3}, {"penalty": "jvp"}, {"unlabelled": TARGET}],
)
def test_batch_norm_and_each_kind_of_step_train_as_on_the_cpu(options):
    found, expected = (fit(Net(nn.BatchNorm1d(8)), exact(**options), **where) for where in (THERE, {}))
    assert_close(found.state_dict(), expected.state_dict())


@pytest.mark.filterwarnings("ignore:The penalty has been exactly zero")
@pytest.mark.skipif(IS_SIMULATED, reason="tests/engine simulates a GPU's rounding")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_deep_resnet_is_accepted_at_the_devices_own_precision(precision):
    net, history = Net(), History()
    net.backbone = pytest.importorskip("torchvision.models").resnet101(num_classes=8)
    data = batches((torch.rand(8, 3, 64, 64), torch.arange(8) % 3))
    fit(net, PMHCallback(Isotropic(0.1)), history, data=data, max_steps=1, precision=precision, **THERE)
    assert history["penalty"][0] > 0


@pytest.mark.filterwarnings("ignore:The penalty has been exactly zero")
def test_the_devices_dropout_is_replayed():
    found = fit(Net(nn.Dropout(0.3)), PMHCallback(Isotropic(0), fraction=1), **THERE)
    assert_same_training(found, fit(Net(nn.Dropout(0.3)), **THERE), 1e-5)


@pytest.mark.parametrize("arm", ARMS[1:])
@pytest.mark.parametrize("kind", [NUISANCE, Transform(wobble), Estimated("domains", target=TARGET, rank=2)], ids=repr)
def test_each_arm_moves_the_weights(arm, kind):
    found = fit(Net(), PMHCallback(kind, arm=arm, unit="rows", ramp=0), **THERE, max_epochs=1)
    assert 1e-4 < (weights(found) - weights(fit(Net(), max_epochs=1))).norm() < 10


def test_the_nuisances_that_need_a_model_train_as_on_the_cpu():
    class Text(Net):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding.from_pretrained(X.clone(), freeze=False)

        def forward(self, ids):
            return super().forward(self.embedding(ids))

        def training_step(self, batch, batch_idx):
            return super().training_step(batch[:2], batch_idx)

    data = [(torch.arange(8), Y[:8], torch.arange(8, 16))] * 2
    kinds = [
        nuisance.AtTokens(Transform(wobble), [1, 2]),
        nuisance.ByLayer({"backbone.0": Transform(wobble)}),
        nuisance.SecondView(key=2),
    ]
    for kind in kinds:
        found, expected = (fit(Text(), PMHCallback(kind, ramp=0), data=iter(data), **where) for where in (THERE, {}))
        assert_same_training(found, expected, 1e-4)


IMAGES = torch.rand(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))
BASIS = Subspace(IMAGES[:2] - 0.5, 0.1)
NUISANCES = [
    *(Isotropic(0.1), BASIS, BASIS + Isotropic(0.1), Transform(wobble, per_row=True)),
    InPixels(BASIS, mean=[0.1, 0.2, 0.3], std=0.5, clamp=(0, 1)),
    PerPosition(Subspace(torch.eye(3)[:1], 0.1), dim=1),
    *(kind() for kind in (nuisance.Blur, nuisance.JPEG, nuisance.Lighting, nuisance.Noise, nuisance.Occlusion)),
]


@pytest.mark.parametrize("kind", NUISANCES, ids=repr)
@pytest.mark.parametrize("arm", ["matched", "isotropic", "wrong", "signal"])
def test_a_nuisance_draws_on_the_device_and_pickles_nothing_that_is_there(kind, arm):
    drawing, x = nuisance_for_arm(arm, kind, 0, BASIS), moved(IMAGES)
    pickled = pickle.dumps(drawing)
    drawing.check(x)
    first, second = (drawing.sample(x, torch.Generator(DEVICE).manual_seed(1)) for _ in range(2))
    assert (first.device, first.shape) == (x.device, x.shape)
    assert first.norm() > 0
    assert torch.equal(first, second)
    assert len(pickle.dumps(drawing)) == len(pickled)
    assert torch.equal(pickle.loads(pickle.dumps(drawing)).sample(x, torch.Generator(DEVICE).manual_seed(1)), first)


SHIFTED, MODEL = 2 * wobble(X) + 1, Net()
ESTIMATORS = {
    "from_attacks": ((X, Y), MODEL, PGD(0.1, random_start=False), 2),
    "from_augmentation": (X, wobble, 2),
    "from_class_moves": ((X, Y), (SHIFTED, Y), 2),
    "from_class_scatter": ((X, Y), 2),
    "from_coordinates": (X, [0, 2]),
    "from_domain_gram": (X, SHIFTED, 2),
    "from_domains": (X, SHIFTED, 2),
    "from_environments": ([X, SHIFTED, -SHIFTED], 2),
    "from_noise": (X, SHIFTED),
    "from_pairs": (X, SHIFTED, 2),
    "from_rewrites": (X, [SHIFTED, wobble(X)], 2),
    "from_sequences": (X.view(4, 8, 6), 2),
    "from_tokens": (X, [[0, 1, 2], [5, 6]], 2),
    "signal_subspace": ((X, Y),),
}


def covariance(estimated):
    (found,) = innermost(estimated)
    factor = found._covariance_factor(X).cpu()
    return factor.T @ factor


@pytest.mark.parametrize("name", [name for name in estimate.__all__ if name.startswith(("from_", "signal_"))])
def test_an_estimator_finds_what_it_finds_on_the_cpu(name):
    function, arguments = getattr(estimate, name), ESTIMATORS[name]
    assert_close(covariance(function(*moved(arguments))), covariance(function(*arguments)))


def test_the_preflight_and_an_allocation_take_a_subspace_and_data_on_the_device():
    there = Subspace(moved(NUISANCE.basis), 1.0)
    assert estimate.preflight(there, moved((X, Y))).status == estimate.preflight(NUISANCE, (X, Y)).status
    found, expected = (
        estimate.allocate(*a, data=b)
        for a, b in (((there, "cube_root"), moved((X, Y))), ((NUISANCE, "cube_root"), (X, Y)))
    )
    assert_close(covariance(found), covariance(expected))


METRICS = {
    "TDI": (X, SHIFTED),
    "Drift": (X, SHIFTED),
    "LinearCKA": (X + 1000, SHIFTED),
    "LayoutTDI": (X, Y),
    "NuisanceToSignal": (X, SHIFTED, -X),
    "BlindSpotRatio": (X, SHIFTED, Y > 0),
    "JacobianNorm": (MODEL, X),
    "JacobianAnisotropy": (MODEL, X),
    "PathLengthRatio": (MODEL, X, SHIFTED),
    "SaliencyStability": (MODEL, X, SHIFTED),
}


@pytest.mark.parametrize("name", metrics.__all__)
def test_a_metric_and_its_function_give_what_they_give_on_the_cpu(name):
    kind, arguments = getattr(metrics, name), METRICS[name]
    (function,) = (f for f in metrics.functional.__all__ if f.replace("_", "") == name.lower())
    assert_close(kind().to(DEVICE)(*moved(arguments)), expected := kind()(*arguments))
    assert_close(getattr(metrics.functional, function)(*moved(arguments)), expected)


BASELINES = {
    "AdaptiveBatchNorm": (TARGET,),
    "AdversarialTraining": (PGD(0.1, random_start=False),),
    "DeepCORAL": (TARGET,),
    "GroupDRO": ("2", 3),
    "IRM": ("2",),
    "JacobianRegularization": (),
    "JointTraining": ((TARGET, Y[:8]),),
    "Projection": (NUISANCE,),
    "SelfTraining": (TARGET,),
    "TrivialAugment": (),
    "VAT": (0.5,),
}


IMAGE_BATCHES = torch.utils.data.DataLoader([(torch.rand(3, 8, 8), row % 3) for row in range(112)], 8)


def of_images(**options):
    module = Net(**options)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        module.backbone = nn.Sequential(nn.Conv2d(3, 2, 7), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten())
    return module


def test_a_model_adapts_to_a_deployments_images():
    field = 3 + torch.rand(40, 3, 8, 8)
    # Running statistics lag behind weights that move, so these stand still.
    module = fit(of_images(lr=0.0), PMHCallback(unlabelled=field), data=IMAGE_BATCHES, **THERE).cpu()
    convolution, batch_norm = module.backbone[:2]
    away = [(convolution(x).mean(dim=(0, 2, 3)) - batch_norm.running_mean).norm() for x in (field, field - 3)]
    assert away[0] < away[1] / 10


def is_baseline(kind):
    return issubclass(kind, callbacks.Baseline) and kind is not callbacks.Baseline and not inspect.isabstract(kind)


@pytest.mark.parametrize("name", [name for name in callbacks.__all__ if is_baseline(getattr(callbacks, name))])
def test_a_baseline_trains_as_on_the_cpu(name):
    def trained(*made, **where):
        if name == "TrivialAugment":
            return fit(of_images(), *made, data=IMAGE_BATCHES, **where).state_dict()
        return fit(Sited(nn.BatchNorm1d(8)), *made, data=with_sites(), **where).state_dict()

    found, expected = (trained(getattr(callbacks, name)(*BASELINES[name]), **where) for where in (THERE, {}))
    assert any(not torch.allclose(found[key].cpu(), plain, atol=1e-5) for key, plain in trained().items())
    if name not in ("VAT", "JacobianRegularization", "TrivialAugment"):  # they draw from the device's generator
        assert_close(found, expected)


def test_a_study_with_a_transform_scores_as_on_the_cpu():
    def studied(out, gain, **where):
        options = {"arms": ["erm", "augment", "matched"], "seeds": 1, "trainer": {"max_epochs": 2} | where}
        return study(Net, lambda: (loader(), loader()), Transform(lambda x: x * gain), out=out, **options)

    gain = torch.linspace(0.5, 2, 6)  # the transform works only where this is
    found, expected = studied("there", moved(gain), **THERE), studied("here", gain, accelerator="cpu")
    for ours, theirs in zip(found.runs, expected.runs, strict=True):
        assert ours.metrics["drift"] == pytest.approx(theirs.metrics["drift"], rel=1e-3)


def test_a_default_study_with_an_estimate_has_every_arm():
    kind = Estimated("domains", target=(TARGET, Y[:8]), rank=2)
    result = study(Net, lambda: (loader(), loader()), kind, out="out", seeds=1, trainer={"max_steps": 3} | THERE)
    assert {*ARMS, "projection", "self_training"} <= {run.arm for run in result.runs if not run.diverged}


def test_the_study_of_poses_runs():
    poses = pytest.importorskip("tests.tasks.test_coco_pose")
    poses.write_coco("coco")
    options = "--data.shifts [occlusion_0.3] --data.num_workers 0 --trainer.max_steps 1 --trainer.accelerator auto"
    assert poses.studied("coco_pose", f"{poses.TINY} {options}", ["matched"])["matched"]["drift"] > 0


@pytest.mark.parametrize("is_lightning", [True, False])
def test_a_diagnosis_of_clean_data_is_the_cpus(is_lightning):
    model = Net() if is_lightning else nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(784, 3))
    data = loader() if is_lightning else (IMAGES.repeat(4, 1, 1, 1), Y[:16])
    found, expected = (
        diagnose(model, data, trainer=where, attack_steps=2) for where in (THERE, {"accelerator": "cpu"})
    )
    assert {m.test for m in found.measurements} == {m.test for m in expected.measurements}
    ours, theirs = (
        [m.value for m in d.measurements if m.test == "clean" and "jacobian" not in m.measure]
        for d in (found, expected)
    )
    assert ours
    assert ours == pytest.approx(theirs, rel=1e-2)


def test_a_diagnosis_in_half_precision_leaves_the_weights_as_they_were():
    diagnose(model := Net(), loader(), trainer=THERE | {"precision": "bf16-true"}, noise=[0.1], radii=[])
    torch.testing.assert_close(model.state_dict(), Net().state_dict(), atol=0, rtol=0)


def test_features_are_extracted_and_each_adapter_is_fitted():
    encoder = Encoder()
    features = adapters.extract(moved(encoder), (X, Y), Transform(wobble))
    assert_close(features.augmented, adapters.extract(encoder, (X, Y), Transform(wobble)).augmented)
    settings = adapters.Settings(epochs=1, hidden=8, batch_size=16)
    found = adapters.compare(features, features, features, seeds=1, settings=settings, trainer=THERE | QUIET)
    assert len(found.runs) > 5
    adapter = adapters.fit(features, settings=settings, trainer=THERE | QUIET)
    assert_close(moved(adapter)(moved(features.clean)), adapter(features.clean))
    assert adapters.damage(moved(adapter), features).drift == pytest.approx(
        adapters.damage(adapter, features).drift, 1e-3
    )
