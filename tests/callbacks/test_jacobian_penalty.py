import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from pmh_lightning import PMHCallback
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import ByLayer, Isotropic, Subspace, Transform
from pmh_lightning.penalty import jacobian_penalty
from tests.support import EXACT, History, Net, assert_same_training, exact, fit, loader, rows, weights, wobble

NUISANCE = Subspace(torch.randn(2, 6, generator=torch.Generator().manual_seed(0)), [0.5, 0.2])
FACTOR = NUISANCE.basis * NUISANCE.sigma[:, None]


def trace(function, x, covariance):
    """From the whole Jacobian, in reverse mode."""
    jacobians = torch.func.vmap(torch.func.jacrev(function))(x)
    return torch.einsum("nfi,nfj,ij->n", jacobians, jacobians, covariance).mean()


class WithPenalty(Net):
    def __init__(self, penalty):
        super().__init__()
        self.penalty = penalty

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + 0.7 * self.penalty(self.backbone, batch[0])


@pytest.mark.parametrize("normalize", [False, True])
def test_the_exact_penalty_is_the_trace_of_the_whole_jacobian(normalize):
    def penalty(backbone, x):
        features = (lambda row: F.normalize(backbone(row), dim=0)) if normalize else backbone
        return trace(features, x, FACTOR.T @ FACTOR + 0.01 * torch.eye(6))

    callback = PMHCallback(
        NUISANCE + Isotropic(0.1), scheme="paired", penalty="exact", **EXACT | {"normalize": normalize}
    )
    assert_same_training(fit(Net(), callback), fit(WithPenalty(penalty)), 1e-5)


def test_the_plain_function_is_that_trace_too():
    backbone, x = Net().backbone, rows()[0]
    torch.testing.assert_close(
        jacobian_penalty(backbone, x, FACTOR, normalize=False), trace(backbone, x, FACTOR.T @ FACTOR)
    )


def test_at_several_layers_the_traces_add():
    def penalty(backbone, x):
        return trace(backbone, x, FACTOR.T @ FACTOR) + trace(backbone[1:], backbone[0](x), 0.04 * torch.eye(8))

    nuisance = ByLayer({"input:x": NUISANCE, "backbone.0": Isotropic(0.2)})
    assert_same_training(
        fit(Net(), PMHCallback(nuisance, scheme="paired", penalty="exact", **EXACT)), fit(WithPenalty(penalty))
    )


def test_under_mixed_the_task_loss_sees_delta_and_the_product_is_taken_at_the_clean_rows():
    class ByHand(Net):
        def training_step(self, batch, batch_idx):
            x, y = batch
            moved = torch.autograd.functional.jvp(self.backbone, x, wobble(x) - x, create_graph=True)[1]
            return F.cross_entropy(self(wobble(x)), y) + 0.7 * moved.square().sum(1).mean()

    assert_same_training(fit(Net(), exact("mixed", penalty="jvp")), fit(ByHand()))


@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm1d(8),
        nn.Dropout(0.3),
        nn.Sequential(
            nn.Unflatten(1, (2, 4)), nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), nn.Flatten()
        ),
    ],
    ids=["batch norm", "dropout", "attention"],
)
def test_a_small_difference_trains_as_the_product_does(layer):
    def train(size, **options):
        nuisance = Transform(lambda x: x + size * torch.cos(x))
        callback = PMHCallback(
            nuisance, scheme="paired", **EXACT | {"weight": 0.02 / size**2, "fraction": 0.5} | options
        )
        return fit(Net(copy.deepcopy(layer)), callback, precision="64-true", max_epochs=1)

    found = train(1.0, penalty="jvp")
    assert_same_training(found, train(1e-7), 1e-5)
    assert (weights(found) - weights(train(1.0, weight=0))).abs().max() > 1e-3


@pytest.mark.parametrize(
    "layer",
    [
        nn.LayerNorm(4),
        nn.GroupNorm(1, 3),
        nn.InstanceNorm1d(3, affine=True),
        nn.BatchNorm1d(3),
        nn.RMSNorm(4),
        nn.Softmax(-1),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_the_penaltys_gradient_is_that_of_a_central_difference(layer):
    model = nn.Sequential(nn.Linear(4, 4), layer, nn.Tanh()).double()
    x, direction = torch.randn(5, 3, 4).double(), torch.randn(1, 3, 4).double()
    difference = ((model(x + 1e-5 * direction) - model(x - 1e-5 * direction)) / 2e-5).square().sum() / 5
    found, expected = (
        torch.autograd.grad(penalty, list(model.parameters()))
        for penalty in (jacobian_penalty(model, x, direction, normalize=False), difference)
    )
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-6)


def test_it_runs_under_autocast():
    def first_penalty(**options):
        history = History()
        fit(Net(), PMHCallback(NUISANCE, penalty="exact"), history, max_steps=1, **options)
        return history["penalty"][0]

    assert first_penalty(precision="bf16-mixed") == pytest.approx(first_penalty(), rel=0.05)


class Checkpointed(Net):
    def forward(self, x):
        return self.head(checkpoint(self.backbone, x, use_reentrant=False))


class WithoutTangent(nn.Module):
    class Function(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x.clone())

    def forward(self, x):
        return self.Function.apply(x)


@pytest.mark.parametrize(
    ("module", "make", "message"),
    [
        (Net(), lambda: exact(penalty="exact"), "no short list"),
        (Net(), lambda: exact(penalty="exakt"), "Did you mean 'exact'"),
        (Net(), lambda: exact("paired", penalty="jvp", task_mix=0.5), "no second side"),
        (Checkpointed(), lambda: exact(penalty="jvp"), "gradient checkpointing"),
        (Net(WithoutTangent()), lambda: exact(penalty="jvp"), "forward-mode"),
    ],
)
def test_what_has_no_product_is_refused_before_the_weights_change(module, make, message):
    before = weights(module)
    with pytest.raises(PMHError, match=message):
        fit(module, make(), data=loader())
    assert torch.equal(weights(module), before)
