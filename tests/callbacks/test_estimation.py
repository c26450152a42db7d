"""Nuisances that are estimated inside ``fit``, or that act at several places."""

import lightning as L
import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from pmh_lightning import PMHCallback, estimate
from pmh_lightning.callbacks import LayerOutput
from pmh_lightning.errors import PMHError, PMHWarning
from pmh_lightning.estimate import PGD, Estimated
from pmh_lightning.nuisance import AtTokens, ByLayer, InPixels, Isotropic, Subspace, Transform
from tests.support import (
    EXACT,
    Net,
    assert_same_training,
    batches,
    exact,
    fit,
    loader,
    rows,
    squared_distance,
    trainer,
    wobble,
)

X, Y = rows(64)
AXIS = torch.eye(6)[5]
SHIFTED = X + torch.linspace(1, 3, 64)[:, None] * AXIS

ignore_preflight = pytest.mark.filterwarnings("ignore:Preflight")


def assert_same_estimate(found, expected):
    matrices = [(s.basis.flatten(1).T * s.sigma.square()) @ s.basis.flatten(1) for s in (found, expected)]
    torch.testing.assert_close(*matrices, atol=1e-4, rtol=1e-4)


def estimated(wanted, module=None, data=None, **options):
    callback = PMHCallback(wanted, **options)
    fit(module or Net(lr=0), callback, data=data or loader(64), max_epochs=1)
    return callback.estimate


def test_training_equals_that_with_the_estimate_made_beforehand():
    def train(nuisance):
        return fit(
            Net(nn.BatchNorm1d(8), nn.Dropout(0.2)), PMHCallback(nuisance, seed=0), data=loader(64, shuffle=True)
        )

    callback = PMHCallback(Estimated("pairs", target=SHIFTED) + Isotropic(0.1))
    assert callback.estimate is None
    found, expected = train(callback.nuisance), train(estimate.from_pairs(X, SHIFTED) + Isotropic(0.1))
    torch.testing.assert_close(found.state_dict(), expected.state_dict())


@ignore_preflight
@pytest.mark.parametrize(
    ("wanted", "direct"),
    [
        (
            Estimated("domain_gram", target=(SHIFTED, Y), rank=3, options={"by_class": True}),
            lambda f: estimate.from_domain_gram((X, Y), (SHIFTED, Y), 3, by_class=True, features=f),
        ),
        (
            Estimated("rewrites", target=[SHIFTED, wobble(X)], rank=2),
            lambda f: estimate.from_rewrites(X, [SHIFTED, wobble(X)], 2, features=f),
        ),
        (
            Estimated("augmentation", rank=2, options={"augmentation": wobble}),
            lambda f: estimate.from_augmentation(X, wobble, 2, features=f),
        ),
        (Estimated("class_scatter", rank=2), lambda f: estimate.from_class_scatter((X, Y), 2, features=f)),
        (
            Estimated("coordinates", options={"coordinates": [1, 4]}),
            lambda f: estimate.from_coordinates(X, [1, 4], features=f),
        ),
        (
            Estimated("environments", source=X, target=[X + 3, X - 3 * AXIS], rank=1),
            lambda f: estimate.from_environments([X, X + 3, X - 3 * AXIS], 1, features=f),
        ),
        (
            Estimated("pairs", target=wobble(X), rank=3, allocation="cube_root"),
            lambda f: estimate.allocate(
                estimate.from_pairs(X, wobble(X), 3, features=f), "cube_root", data=(X, Y), features=f
            ),
        ),
    ],
    ids=lambda value: getattr(value, "method", ""),
)
@pytest.mark.parametrize("inject", [None, "backbone.1"])
def test_each_method_gives_what_its_function_gives_at_the_input_and_at_a_layer(wanted, direct, inject):
    assert_same_estimate(estimated(wanted, inject=inject), direct(inject and LayerOutput(Net(), inject)))


@ignore_preflight
def test_attacks_climb_the_modules_own_loss():
    attack = PGD(0.5, 3, norm="l2", random_start=False)
    found = estimated(Estimated("attacks", rank=2, options={"attack": attack}))
    assert_same_estimate(found, estimate.from_attacks((X, Y), Net(), attack, 2))


def test_data_takes_the_datamodules_way_to_the_encoder_with_or_without_labels():
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return DataLoader([{"x": x, "y": y} for x, y in zip(X, Y, strict=True)], 8)

        def night_dataloader(self):
            return DataLoader(SHIFTED, 24)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return 10 * batch["x"], batch["y"]

    found = estimated(Estimated("noise", target="night_dataloader"), data=Data())
    assert found.sigma == pytest.approx(10 * (SHIFTED - X).square().mean().sqrt().item())
    with pytest.raises(PMHError, match="Did you mean 'night_dataloader'"):
        estimated(Estimated("noise", target="night_loader"), data=Data())


def test_batch_norm_does_not_hide_a_domains_shift_and_dropout_adds_none():
    module = Net(nn.BatchNorm1d(8), nn.Dropout(0.5), lr=0)
    found = estimated(Estimated("pairs", target=X + 2 * AXIS), module, inject="backbone.2")
    layer = module.backbone[0]
    shift = (2 * layer.weight @ AXIS / layer(X[:8]).std(0)).detach()
    assert_same_estimate(found, Subspace(shift[None], 1.0))


class Estimates(L.Callback):
    def __init__(self, callback):
        self.callback, self.seen = callback, []

    def on_train_batch_end(self, trainer, *args):
        if not self.seen or self.callback.estimate is not self.seen[-1][1]:
            self.seen.append((trainer.global_step - 1, self.callback.estimate))


@ignore_preflight
def test_a_hidden_estimate_is_made_again_after_the_warm_up_and_on_refresh_and_a_resumed_run_is_the_same(tmp_path):
    def make():
        wanted = Estimated("pairs", target=SHIFTED, rank=2, refresh=2)
        return PMHCallback(wanted, inject="backbone.1", warmup=3, ramp=0, seed=0)

    log = Estimates(callback := make())
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    straight = fit(Net(), callback, log, saver, data=loader(64), max_epochs=4, enable_checkpointing=True)
    assert [step for step, _ in log.seen] == [0, 3, 16]
    at_refresh = Net()
    at_refresh.load_state_dict(torch.load(tmp_path / "epoch=1.ckpt", weights_only=True)["state_dict"])
    assert_same_estimate(
        callback.estimate, estimate.from_pairs(X, SHIFTED, 2, features=LayerOutput(at_refresh, "backbone.1"))
    )
    trainer(make(), max_epochs=4).fit(
        resumed := Net(), loader(64), ckpt_path=tmp_path / "epoch=0.ckpt", weights_only=True
    )
    assert_same_training(resumed, straight, atol=0)


def test_a_checkpoint_of_format_1_keeps_its_signal():
    callback = exact(arm="signal")
    callback.load_state_dict({"format": 1, "seed": 3, "batches": 8, "total_steps": 20, "signal": AXIS[None]})
    state = callback.state_dict()
    assert (state["seed"], state["batches"], state["signal"][""]["basis"].tolist()) == (3, 8, [AXIS.tolist()])


def test_an_estimate_that_fails_the_preflight_is_warned_of():
    with pytest.warns(PMHWarning, match="Preflight: .* give different subspaces"):
        estimated(Estimated("pairs", target=X + torch.randn_like(X), rank=3))


@pytest.mark.parametrize("scheme", ["mixed", "paired"])
def test_several_layers_are_perturbed_in_one_pass(scheme):
    class ByHand(Net):
        def training_step(self, batch, batch_idx):
            x, y = batch
            clean, moved = (
                self.backbone(x),
                self.backbone[1:]((hidden := self.backbone[0](wobble(x))) + (wobble(hidden) - hidden).detach()),
            )
            loss = F.cross_entropy(self.head(moved if scheme == "mixed" else clean), y)
            return loss + 0.7 * squared_distance(clean.detach() if scheme == "mixed" else clean, moved)

    nuisance = ByLayer({"backbone.0": Transform(wobble), "input:x": Transform(wobble)})
    assert_same_training(fit(Net(), PMHCallback(nuisance, scheme=scheme, **EXACT)), fit(ByHand()))


class Maps(Net):
    def __init__(self):
        super().__init__(lr=0)
        layers = (
            nn.Conv2d(3, 4, 3),
            nn.Tanh(),
            nn.Conv2d(4, 5, 1),
            nn.Tanh(),
            nn.Conv2d(5, 8, 1),
            nn.AdaptiveAvgPool2d(1),
        )
        self.backbone = nn.Sequential(*layers, nn.Flatten())


@ignore_preflight
@pytest.mark.parametrize("arm", ["matched", "wrong", "signal"])
def test_the_domain_gram_of_feature_maps_is_taken_at_several_layers(arm):
    images, module, layers = torch.randn(64, 3, 6, 6), Maps(), ("backbone.1", "backbone.3")
    night = 0.5 * torch.randn(40, 3, 9, 9) - 1
    wanted = ByLayer(dict.fromkeys(layers, Estimated("domain_gram", target=night, rank=2, dim=1)))
    found = estimated(wanted, module, DataLoader(TensorDataset(images, Y), 8), arm=arm)
    for layer in layers:
        expected = estimate.from_domain_gram(images, night, 2, features=LayerOutput(module, layer, dim=1))
        assert_same_estimate(found.nuisances[layer].nuisance, expected)


class Text(Net):
    """Keeps what its layers were given in place of the embeddings."""

    def __init__(self):
        super().__init__(lr=0)
        self.embedding = nn.Embedding(12, 6)
        self.backbone.register_forward_pre_hook(self.note)
        self.seen = []

    def note(self, module, args):
        self.seen.append(args[0].detach())

    def forward(self, input_ids, attention_mask):
        return self.head((self.backbone(self.embedding(input_ids)) * attention_mask[..., None]).mean(1))

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch["input_ids"], batch["attention_mask"]), batch["labels"])
        self.delta = self.seen[-1] - self.embedding(batch["input_ids"]).detach()
        self.ids = batch["input_ids"]
        return loss


def padded(items):
    ids = nn.utils.rnn.pad_sequence([ids for ids, _ in items], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": torch.tensor([label for _, label in items])}


SENTENCES = [(torch.tensor([1 + i % 2] * (1 + i % 5) + [5 + i % 7]), i % 2) for i in range(60)]


@ignore_preflight
@pytest.mark.parametrize("classes", [list(range(5, 12)), "identifiers"])
def test_a_token_class_is_perturbed_at_its_tokens_alone(classes):
    module = Text()
    module.identifiers = lambda: list(range(5, 12))
    wanted = Estimated("tokens", rank=2, options={"classes": classes})
    found = estimated(wanted, module, DataLoader(SENTENCES, 7, collate_fn=padded), fraction=1)
    assert torch.equal(module.delta.norm(dim=2) > 0, module.ids >= 5)
    values = torch.linalg.eigvalsh(2 * module.embedding.weight[5:].T.cov())
    assert found.nuisance.nuisance.sigma.square().tolist() == pytest.approx(values.flip(0)[:2].tolist(), rel=1e-4)


def test_the_signal_of_text_is_the_difference_of_the_classes_mean_tokens():
    module = Text()
    estimated(Isotropic(0.1), module, DataLoader(SENTENCES, 7, collate_fn=padded), arm="signal", fraction=1)
    means = torch.stack([module.embedding(ids).mean(0) for ids, _ in SENTENCES]).detach()
    cosines = F.cosine_similarity(module.delta, means[1::2].mean(0) - means[::2].mean(0), dim=2)
    assert cosines.abs().min() > 0.999


def test_the_signal_of_graphs_is_the_difference_of_the_classes_mean_nodes():
    geometric = pytest.importorskip("torch_geometric")

    class Graphs(Net):
        def forward(self, x, batch):
            self.given = x
            return self.head(geometric.nn.global_mean_pool(self.backbone(x), batch))

        def training_step(self, batch, batch_idx):
            loss = F.cross_entropy(self(batch.x, batch.batch), batch.y)
            self.delta = self.given - batch.x
            return loss

    graphs = [geometric.data.Data(torch.randn(2 + i % 3, 6), y=torch.tensor([i % 2])) for i in range(20)]
    module, means = Graphs(), torch.stack([graph.x.mean(0) for graph in graphs])
    estimated(Isotropic(0.1), module, geometric.loader.DataLoader(graphs, 5), arm="signal", fraction=1)
    assert F.cosine_similarity(module.delta, means[1::2].mean(0) - means[::2].mean(0), dim=1).abs().min() > 0.999


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Estimated("pair", target=X), "Did you mean 'pairs'"),
        (lambda: Estimated("pairs"), "`target`: `method='pairs'` needs one"),
        (lambda: Estimated("class_scatter", target=X), "takes none"),
        (lambda: Estimated("domains", target=X, options={"by_classes": True}), "Did you mean 'by_class'"),
        (lambda: Estimated("augmentation"), "needs 'augmentation'"),
        (lambda: Estimated("class_scatter", refresh=0), "`refresh`: got 0"),
        (lambda: PMHCallback(InPixels(Estimated("class_scatter"))), "cannot be inside InPixels"),
        (lambda: estimated(Estimated("pairs", target=X[:10] + 1)), "`shifted` ends after 10 samples"),
        (lambda: estimated(Estimated("class_scatter"), data=batches((X, Y))), "Pass some of them as `source`"),
        (lambda: estimated(ByLayer({"backbone.9": Isotropic(1)})), "`ByLayer`: no submodule"),
        (lambda: estimated(AtTokens(Isotropic(1), [1])), "not an nn.Embedding"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(PMHError, match=message):
        call()


@ignore_preflight
@pytest.mark.parametrize("wrapped", [lambda s: s, lambda s: DistributedSamplerWrapper(s, num_replicas=2, rank=0)])
def test_rows_that_the_loaders_sampler_leaves_out_are_not_read(wrapped):
    data = loader(64, sampler=wrapped(SubsetRandomSampler(torch.arange(24))))
    found = estimated(Estimated("class_scatter", rank=2), data=data)
    assert_same_estimate(found, estimate.from_class_scatter((X[:24], Y[:24]), 2))


def test_the_inputs_of_a_mapping_are_found_behind_its_labels_and_never_filled_in():
    class Named(Net):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch["image"]), batch["label"])

    data = DataLoader([{"label": y, "image": x} for x, y in zip(X, Y, strict=True)], 16)
    found = estimated(Estimated("pairs", target=SHIFTED), Named(), data)
    assert_same_estimate(found, estimate.from_pairs(X, SHIFTED))
    for source in (data, [{"y": X[:, :2], "x": X}], [(X.numpy(), Y.numpy())]):
        assert_same_estimate(estimate.from_augmentation(source, lambda x: x + AXIS), Subspace(AXIS[None], 1.0))
    with pytest.raises(PMHError, match="lacks 'image'"):
        estimated(Estimated("pairs", target=[{"pixels": SHIFTED}]), Named(), data)


def test_numpys_usual_types_give_what_tensors_give():
    wanted = [Estimated("pairs", target=target) for target in (SHIFTED.double().numpy(), SHIFTED)]
    assert_same_estimate(*(estimated(one, inject="backbone.0") for one in wanted))
    assert_same_estimate(*(estimate.from_attacks((X, y), Net(), PGD(0.1, 1)) for y in (Y.int().numpy(), Y)))
    subspace = Subspace(torch.eye(6)[:2], [1.0, 2.0])
    assert_same_estimate(*(estimate.allocate(subspace, "cube_root", predictor=v) for v in (X[0].numpy(), X[0])))


def test_dropout_that_the_modules_own_forward_applies_is_off_too():
    class Dropping(Net):
        def forward(self, x):
            return super().forward(F.dropout(x, 0.5, self.training))

    wanted = Estimated("pairs", target=SHIFTED)
    assert_same_estimate(*(estimated(wanted, module(lr=0), inject="backbone.0") for module in (Dropping, Net)))
