"""Each baseline against a module that has it written out."""

from queue import SimpleQueue

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from pmh_lightning import GeometryMonitor
from pmh_lightning.callbacks import (
    IRM,
    VAT,
    AdversarialTraining,
    DeepCORAL,
    GroupDRO,
    JacobianRegularization,
    Projection,
)
from pmh_lightning.errors import PMHError, PMHWarning
from pmh_lightning.estimate import PGD, Estimated
from pmh_lightning.nuisance import Isotropic, PerPosition, Subspace
from tests.callbacks.test_steps import Adversarial
from tests.support import History, Net, assert_same_training, batches, exact, fit, loader, rows, trainer, weights

X, Y = rows()
SITE = (X[:, 5] > 0).long() + (X[:, 4] > 0.5).long()
NUISANCE = Subspace(torch.tensor([[0.0, 0, 0, 1, 1, 0], [0, 0, 0, 2, 0, 1]]), 1.0)
TARGET = 3 * rows(8, seed=1)[0]


def with_sites(batch_size=8, **options):
    return DataLoader(TensorDataset(X, Y, SITE), batch_size, **options)


class InParts(Net):
    """Its head is outside its encoder, and it logs."""

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.head(self.backbone(batch[0])), batch[1])
        self.log("loss", loss)
        return {"loss": loss}


modules = pytest.mark.parametrize("module", [Net, InParts])


def projected(x):
    return x - x @ torch.linalg.pinv(NUISANCE.basis) @ NUISANCE.basis


class Projected(Net):
    def forward(self, x):
        return super().forward(projected(x))


@modules
def test_projection_trains_evaluates_and_predicts_on_projected_inputs(module):
    class Predicting(module):
        def predict_step(self, batch):
            return self(batch[0])

    callback = Projection(NUISANCE)
    found, expected = fit(Predicting(), callback), fit(Projected())
    assert_same_training(found, expected)
    torch.testing.assert_close(torch.cat(found.trainer.predict(found, loader())), expected(X))
    with callback.applied_to(found):
        torch.testing.assert_close(found(X), expected(X))
    assert not torch.allclose(found(X), expected(X))


def test_noise_that_another_callback_adds_is_projected_out_whatever_their_order():
    for callbacks in (
        [GeometryMonitor(NUISANCE), Projection(NUISANCE)],
        [Projection(NUISANCE), GeometryMonitor(NUISANCE)],
    ):
        assert trainer(*callbacks).validate(Net(), loader(), verbose=False)[0]["val/drift"] < 1e-5


def test_an_estimated_projection_comes_back_from_a_checkpoint():
    def make():
        return Projection(Estimated("pairs", target=X + NUISANCE.sample(X)))

    runner, net = trainer(make()), Net()
    runner.fit(net, loader(), loader())
    runner.save_checkpoint("model.ckpt")
    assert_same_training(net, fit(Projected()), 1e-5)
    moved = batches((X + 9 * NUISANCE.basis[0], Y))
    found = trainer(make()).test(Net(), moved, ckpt_path="model.ckpt", weights_only=True, verbose=False)[0]
    assert found["accuracy"] == pytest.approx((net(projected(X)).argmax(1) == Y).float().mean().item())
    with pytest.raises(PMHError, match="no estimate yet"):
        trainer(make()).test(Net(), moved)


def test_each_position_is_projected():
    x, layer = torch.randn(4, 5, 6), nn.Linear(6, 2)
    expected = layer(projected(x))
    with Projection(PerPosition(NUISANCE)).applied_to(model := nn.Sequential(layer)):
        torch.testing.assert_close(model(x), expected)


@modules
def test_pgd_training_equals_a_hand_written_attack(module):
    class ByHand(Net):
        def training_step(self, batch, batch_idx):
            x, y = batch
            pixels = start = x * 0.1 + 0.5
            for _ in range(3):
                pixels = pixels.detach().requires_grad_()
                slope = torch.autograd.grad(F.cross_entropy(self((pixels - 0.5) / 0.1), y), pixels)[0]
                pixels = (pixels + 0.02 * slope.sign()).clamp(start - 0.05, start + 0.05).clamp(0.15, 0.85)
            return F.cross_entropy(self((pixels.detach() - 0.5) / 0.1), y)

    attack = PGD(0.05, 3, step_size=0.02, random_start=False, mean=0.5, std=0.1, clamp=(0.15, 0.85))
    assert_same_training(fit(module(), AdversarialTraining(attack)), fit(ByHand()), 1e-5)


@modules
def test_vat_penalises_the_direction_that_moves_the_predictions_most(module):
    """For a small δ the divergence is ½ δᵀHδ, whose largest value at a radius r is ½ r² times H's top eigenvalue."""
    net, history = module(lr=0).double(), History()
    fit(net, VAT(1e-3, iterations=12), history, data=batches((X.double(), Y)), max_steps=1, precision="64-true")

    def top_eigenvalue(x):
        clean = net(x).log_softmax(0).detach()
        hessian = torch.func.hessian(
            lambda d: F.kl_div(net(x + d).log_softmax(0), clean, log_target=True, reduction="sum")
        )
        return torch.linalg.eigvalsh(hessian(0 * x))[-1].item()

    expected = sum(map(top_eigenvalue, X.double())) / len(X) * 1e-6 / 2
    assert history.steps[0]["vat/penalty"] == pytest.approx(expected, rel=0.01)


def test_vats_gradient_is_that_of_the_divergence_from_constant_predictions():
    class ByHand(Net):
        def training_step(self, batch, batch_idx):
            x, y = batch
            clean = self(x).softmax(1).detach()
            divergence = F.kl_div(self(x + deltas.pop(0)).log_softmax(1), clean, reduction="batchmean")
            return F.cross_entropy(self(x), y) + 3 * divergence

    seen, deltas, found = SimpleQueue(), [], Net()  # what a list took in during a dry run would be undone
    found.backbone.register_forward_pre_hook(lambda module, args: seen.put(args[0].detach()))

    class Note(L.Callback):
        def on_train_batch_end(self, *args):
            inputs = [seen.get() for _ in range(seen.qsize())]
            deltas.append(inputs[-2] - inputs[-1])

    fit(found, VAT(0.8, weight=3), Note())
    assert torch.cat(deltas).norm(dim=1).tolist() == pytest.approx([0.8] * 64, rel=1e-5)
    assert_same_training(found, fit(ByHand()))


def test_the_jacobian_penalty_is_the_squared_frobenius_norm():
    class OneOutput(Net):
        """With one output, a random sign gives the norm exactly."""

        def __init__(self, weight=0.0):
            super().__init__()
            self.head, self.weight = nn.Linear(8, 1), weight
            nn.init.constant_(self.head.weight, 0.3), nn.init.zeros_(self.head.bias)

        def training_step(self, batch, batch_idx):
            x, y = batch
            penalty = torch.func.vmap(torch.func.jacrev(self))(x).square().sum() / len(x) if self.weight else 0
            return F.mse_loss(self(x)[:, 0], y.float()) + self.weight * penalty

    assert_same_training(fit(OneOutput(), JacobianRegularization(0.5)), fit(OneOutput(0.5)))
    history, net = History(), InParts(lr=0)
    fit(net, JacobianRegularization(projections=100), history, data=batches((X, Y)), max_steps=1)
    expected = torch.func.vmap(torch.func.jacrev(net))(X).square().sum().item() / len(X)
    assert history.steps[0]["jacobian/penalty"] == pytest.approx(expected, rel=0.05)


@modules
@pytest.mark.parametrize(
    "target", [TARGET, DataLoader(TARGET, 3, shuffle=True), [TARGET]], ids=["tensor", "loader", "list"]
)
def test_deep_coral_equals_the_distance_between_dense_covariances(module, target):
    class ByHand(Net):
        def training_step(self, batch, batch_idx):
            difference = self.backbone(batch[0]).T.cov() - self.backbone(TARGET).T.cov()
            return super().training_step(batch, batch_idx) + 300 * difference.square().sum() / (4 * 64)

    assert_same_training(fit(module(), DeepCORAL(target, weight=300)), fit(ByHand()), 1e-5)


@pytest.mark.parametrize("loss", ["cross_entropy", "per_row", nn.CrossEntropyLoss(reduction="none")])
def test_irm_equals_the_published_dummy_scale(loss):
    class Own(InParts):
        def per_row(self, logits, y):
            return -logits.log_softmax(1).gather(1, y[:, None])

    class ByHand(Net):
        def training_step(self, batch, batch_idx):
            x, y, site = batch
            scale = torch.ones((), requires_grad=True)
            losses = [F.cross_entropy(scale * self(x[site == e]), y[site == e]) for e in site.unique()]
            slopes = torch.stack([torch.autograd.grad(each, scale, create_graph=True)[0] for each in losses])
            return F.cross_entropy(self(x), y) + 5 * (self.global_step >= 2) * slopes.square().mean()

    assert_same_training(
        fit(Own(), IRM(2, loss, weight=5, warmup=2), data=with_sites()), fit(ByHand(), data=with_sites())
    )


class DROByHand(Net):
    shares = torch.ones(3) / 3

    def training_step(self, batch, batch_idx):
        x, y, site = batch
        losses = [F.cross_entropy(self(x[site == e]), y[site == e]) if e in site else torch.zeros(()) for e in range(3)]
        self.shares = F.normalize(self.shares * (0.3 * torch.stack(losses).detach()).exp(), p=1, dim=0)
        return self.shares @ torch.stack(losses)


def test_group_dro_equals_exponentiated_gradient_and_resumes(tmp_path):
    callback, saver = GroupDRO(2, 3, step_size=0.3), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    found, expected = (
        fit(InParts(), callback, saver, data=with_sites(), enable_checkpointing=True),
        fit(DROByHand(), data=with_sites()),
    )
    assert_same_training(found, expected)
    torch.testing.assert_close(callback.shares, expected.shares)
    resumed = InParts()
    trainer(GroupDRO(2, 3, step_size=0.3)).fit(
        resumed, with_sites(), ckpt_path=tmp_path / "epoch=0.ckpt", weights_only=True
    )
    assert_same_training(resumed, expected)


WEIGHTLESS = {
    "vat": lambda: VAT(1.0, weight=0),
    "coral": lambda: DeepCORAL(DataLoader(TARGET, 4, shuffle=True), weight=0),
    "jacobian": lambda: JacobianRegularization(0),
    "irm": lambda: IRM(2, weight=0),
    "pgd": lambda: AdversarialTraining(PGD(1e-12)),
}


@pytest.mark.parametrize("name", WEIGHTLESS)
def test_their_own_passes_leave_data_order_dropout_and_batch_norm_alone(name):
    def train(*callbacks):
        return fit(InParts(nn.BatchNorm1d(8), nn.Dropout(0.3)), *callbacks, data=with_sites(shuffle=True)).state_dict()

    torch.testing.assert_close(train(WEIGHTLESS[name]()), train())


@pytest.mark.parametrize("name", WEIGHTLESS)
@pytest.mark.parametrize("order", [1, -1])
def test_they_run_beside_pmh_under_autocast_and_accumulation(name, order):
    options = {"data": with_sites(), "precision": "bf16-mixed", "accumulate_grad_batches": 2}
    found = fit(InParts(), *[WEIGHTLESS[name](), exact("paired", fraction=0.5, seed=0)][::order], **options)
    assert_same_training(found, fit(InParts(), exact("paired", fraction=0.5, seed=0), **options), 2e-3)


def test_one_environment_is_warned_of():
    with pytest.warns(PMHWarning, match="none to compare"):
        fit(InParts(), IRM(lambda batch: 0 * batch[2]), data=with_sites())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Projection(Isotropic(0.1)), "not confined to a subspace"),
        (lambda: Projection(Subspace(torch.eye(6), 1.0)), "all of them"),
        (lambda: AdversarialTraining(0.1), r"PGD\(radius"),
        (lambda: VAT(0), "`radius`: got 0"),
        (lambda: VAT(1, output="haed"), "Did you mean 'head'"),
        (lambda: DeepCORAL(TARGET[:1]), "2 or more samples"),
        (lambda: DeepCORAL("night"), "neither the DataModule nor the module has 'night'"),
        (lambda: IRM("site"), "`environment`: the batch holds no tensor 'site'"),
        (lambda: IRM(0), "each of the 8 samples needs one whole number"),
        (lambda: IRM(2, F.cross_entropy), "reduction='none'"),
        (lambda: IRM(2, "crossentropy"), "Did you mean 'cross_entropy'"),
        (lambda: IRM(2, warmup=100), "cover all of training"),
        (lambda: GroupDRO(2, 2), "numbers from 0 to 2"),
        (lambda: GroupDRO(2, 3, lambda p, y: 5 * F.cross_entropy(p, y, reduction="none")), "not a term of it"),
    ],
)
def test_mistakes_are_named_before_the_weights_change(make, message):
    module = InParts()
    with pytest.raises(PMHError, match=message):
        fit(module, make(), data=with_sites())
    assert torch.equal(weights(module), weights(Net()))


@pytest.mark.parametrize("make", [lambda n: PGD(0.1, n), lambda n: JacobianRegularization(projections=n)])
def test_a_count_that_would_round_to_nothing_is_refused(make):
    with pytest.raises(PMHError, match="whole number of 1 or more"):
        make(0.5)


def test_manual_optimisation_is_refused():
    with pytest.raises(PMHError, match="manual optimisation"):
        fit(Adversarial(), VAT(1.0))


@pytest.mark.parametrize("make", [lambda loss: IRM(2, loss), lambda loss: GroupDRO(2, 2, loss)])
@pytest.mark.parametrize(
    ("name", "activation", "labels"),
    [("nll_loss", nn.LogSoftmax(1), Y), ("binary_cross_entropy", nn.Sigmoid(), F.one_hot(Y).float())],
)
def test_a_named_loss_allows_for_the_steps_own_activation(make, name, activation, labels):
    def row_loss(logits, y):
        return getattr(F, name)(activation(logits), y, reduction="none")

    class Activated(Net):
        def training_step(self, batch, batch_idx):
            return row_loss(self(batch[0]), batch[1]).mean()

    data = batches((X, labels, SITE % 2))
    assert_same_training(*(fit(Activated(), make(loss), data=data) for loss in (name, row_loss)))


@pytest.mark.parametrize(
    ("batch", "environment", "message"),
    [((X, X[:, :3], SITE), 2, "'cross_entropy' needs"), ((X, SITE, Y), 1, "are the environments")],
)
def test_irm_does_not_take_values_or_environments_for_classes(batch, environment, message):
    with pytest.raises(PMHError, match=message):
        fit(InParts(), IRM(environment), data=batches(batch))


def test_the_predictions_of_a_graph_convolution_are_read_after_its_messages():
    geometric = pytest.importorskip("torch_geometric")
    edges = torch.stack([torch.arange(32), torch.arange(32).roll(1)])

    class Nodes(Net):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.head = geometric.nn.SAGEConv(8, 3)

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.head(self.backbone(batch[0]), edges), batch[1])

    data = batches((X, Y, SITE))
    assert_same_training(*(fit(Nodes(), IRM(2, output=output), data=data) for output in (None, "head")))


@pytest.mark.parametrize(
    ("make", "named"), [(exact, {"layers": "backbone"}), (lambda **names: VAT(1.0, **names), {"output": "head"})]
)
def test_a_head_under_weight_norm_is_found(make, named):
    found, expected = Net(), Net()
    for module, names in ((found, {}), (expected, named)):
        nn.utils.parametrizations.weight_norm(module.head)
        fit(module, make(**names), max_epochs=1)
    assert_same_training(found, expected)


def test_evaluation_projects_where_training_did():
    scale = torch.arange(1.0, 7)

    class Scaling(Net):
        def forward(self, x):
            return super().forward(scale * x)

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.head(self.backbone(scale * batch[0])), batch[1])

        def predict_step(self, batch):
            return self(batch[0])

    callback, restored = Projection(NUISANCE), Projection(NUISANCE)
    module = fit(Scaling(), callback, max_epochs=1)
    expected = module.head(module.backbone(projected(scale * X)))
    torch.testing.assert_close(torch.cat(module.trainer.predict(module, loader())), expected)
    restored.load_state_dict(callback.state_dict())
    with restored.applied_to(module):
        torch.testing.assert_close(module(X), expected)
