"""The nuisance that ``PMHCallback(unlabelled=deployment)`` estimates by itself."""

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from pmh_lightning import PMHCallback
from pmh_lightning.nuisance import Isotropic
from pmh_lightning.training.adapting.restyling import Restyling, StyleGap, dim_of_style, statistics_along
from tests.support import fit, trainer
from tests.tasks.runs import REAL_DATA


def test_each_sample_becomes_what_the_deployments_sensor_would_have_read():
    x = torch.randn(200, 3, 64) + 4 * torch.randn(200, 3, 1)  # the levels may carry the label
    level = x.mean(dim=2, keepdim=True)
    field = (x - level) * torch.tensor([[0.5], [1], [2]]) + level + torch.tensor([[5], [0], [-1]])
    restyling = Restyling(Isotropic(0.0))
    restyling.gap = StyleGap.between(1, statistics_along(x, 1), statistics_along(field, 1), torch.ones(200))
    torch.testing.assert_close(x + restyling.sample(x), field, atol=0.5, rtol=0)


def test_a_flat_channel_is_neither_stretched_nor_spoilt():
    x = torch.cat([torch.ones(20, 1, 16), torch.zeros(20, 1, 16)], dim=1)
    gap = StyleGap.between(1, statistics_along(x, 1), statistics_along(2 * x, 1), torch.ones(20))
    torch.testing.assert_close((gap.offset, gap.stretch), (torch.tensor([1.0, 0]), torch.ones(2)))


@pytest.mark.parametrize(
    ("shape", "change", "expected"),
    [
        ((3, 16, 16), 0, 1),
        ((16, 16, 3), 0, 3),
        ((100, 6), 0, 2),
        ((1, 16, 20), torch.linspace(-1, 1, 16)[:, None], 2),
        ((6,), 1, None),
    ],
    ids=["images", "channels last", "time first", "a tilted spectrum", "a table"],
)
def test_the_style_is_taken_along_the_channels_or_where_the_domains_clearly_differ(shape, change, expected):
    x = torch.randn(96, *shape) + 0.3 * torch.randn(96, *[1] * len(shape))  # each sample has a level of its own
    assert dim_of_style(x[:32], x[32:] + change) == expected


class Regressor(L.LightningModule):
    def __init__(self, make_backbone, lr=0.02):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.head, self.lr = make_backbone(), nn.Linear(16, 1), lr

    def training_step(self, batch):
        return F.mse_loss(self.head(self.backbone(batch[0])), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)

    def error(self, x, y):
        return F.mse_loss(self.eval().head(self.backbone(x)), y).item()


def filters():
    return nn.Sequential(nn.Conv1d(1, 16, 5), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten())


def waves(count, gain=1.0, offset=0.0):
    frequency = 1 + 2 * torch.rand(count, 1, 1)
    x = torch.sin(frequency * torch.arange(32) / 2 + 6 * torch.rand(count, 1, 1))
    return gain * x + offset, frequency[:, 0] - 2


def test_a_regression_on_signals_learns_to_ignore_the_deployments_gain_and_offset():
    data, field, scored = DataLoader(TensorDataset(*waves(1600)), 32), waves(100, 1.5, 1)[0], waves(500, 1.5, 1)
    plain, adapted = (fit(Regressor(filters), *c, data=data) for c in ([], [PMHCallback(unlabelled=field)]))
    assert adapted.error(*scored) < min(plain.error(*scored) / 2, scored[1].var() / 2)


@pytest.mark.parametrize("mean", [0, 2], ids=["the same targets", "higher targets"])
def test_a_level_that_is_the_target_is_not_restyled_away(mean):
    def levels(count, mean):
        y = mean + torch.randn(count, 1)
        return y[..., None] + 0.1 * torch.randn(count, 1, 32), y

    data, callback = DataLoader(TensorDataset(*levels(1600, 0)), 32), PMHCallback(unlabelled=levels(200, mean)[0])
    assert fit(Regressor(filters), callback, data=data).error(*levels(500, mean)) < 0.02


@pytest.mark.parametrize("count", [15, 200], ids=["too few to rebalance", "rebalanced"])
def test_a_level_that_is_the_class_is_not_restyled_away_under_other_shares(count):
    class Sorter(Regressor):
        def training_step(self, batch):
            return F.cross_entropy(self.head(self.backbone(batch[0])), batch[1])

    def levels(count, shares):
        y = torch.tensor(shares).multinomial(count, replacement=True)
        return (y + 0.15 * torch.randn(count))[:, None, None] + 0.1 * torch.randn(count, 1, 32), y

    (module := Sorter(filters)).head = nn.Linear(16, 3)
    data, (x, y) = DataLoader(TensorDataset(*levels(1600, [1.0, 1, 1])), 32), levels(1000, [19.0, 4, 1])
    fit(module, PMHCallback(unlabelled=levels(count, [19.0, 4, 1])[0]), data=data)
    assert (module.head(module.backbone(x)).argmax(dim=1) == y).float().mean() > 0.97


def test_only_the_sources_samples_are_moved_and_a_resumed_training_moves_them_alike():
    def trained(path=None):
        torch.manual_seed(0)
        data, field, levels = DataLoader(TensorDataset(*waves(8 * 30)), 8), waves(40, offset=10)[0], []
        module, saver = Regressor(filters), ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
        module.backbone[0].register_forward_pre_hook(lambda _, inputs: levels.append(inputs[0].mean((1, 2))))
        trainer(PMHCallback(unlabelled=field, seed=0), saver, enable_checkpointing=True).fit(
            module, data, ckpt_path=path
        )
        return module.state_dict(), levels

    unbroken, levels = trained()
    assert torch.cat(levels).max() < 12
    assert sorted((levels[-1] / 10).round().tolist()) in ([0] * 6 + [1] * 2, [0] * 2)  # the user's pass, or its twins
    torch.testing.assert_close(trained("saved/epoch=0.ckpt")[0], unbroken, atol=0, rtol=0)


class MeanOfTokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(3, 32).requires_grad_(False), nn.Linear(32, 16)

    def forward(self, input_ids, attention_mask):
        states = self.layer(self.embedding(input_ids)).tanh() * attention_mask[..., None]
        return states.sum(dim=1) / attention_mask.sum(dim=1, keepdim=True)


def test_texts_are_moved_at_their_embeddings_and_padding_does_not_count():
    class Reader(Regressor):
        def training_step(self, batch):
            return F.mse_loss(self.head(self.backbone(batch[0], (batch[0] > 0).long())), batch[1])

    def texts(token, lengths):
        return token * (torch.arange(12) < torch.tensor(lengths * 16)[:, None])

    data = DataLoader(TensorDataset(texts(1, [12, 9]), torch.ones(32, 1)), 8)
    module = fit(Reader(MeanOfTokens), callback := PMHCallback(unlabelled=texts(2, [3, 5])), data=data)
    gap, vectors = callback.state_dict()["adaptation"]["survey"]["gap"], module.backbone.embedding.weight
    torch.testing.assert_close(gap["offset"], vectors[2] - vectors[1])


def slanted_digits(name):
    """Real digits, each turned by up to 45 degrees, with that angle over its limit."""
    with np.load(REAL_DATA / "usps" / "mnist_usps.npz") as content:
        x = torch.from_numpy(content[f"X_{name}"]).float().view(-1, 1, 16, 16)
    y = 2 * torch.rand(len(x), 1) - 1
    cos, sin = (y * torch.pi / 4).cos(), (y * torch.pi / 4).sin()
    grid = F.affine_grid(torch.cat([cos, -sin, 0 * y, sin, cos, 0 * y], 1).view(-1, 2, 3), x.shape, align_corners=False)
    return F.grid_sample(x, grid, align_corners=False), y


def convolutions():
    layers = [m for n in (1, 16, 16) for m in (nn.Conv2d(n, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU())]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def test_a_regression_of_the_slant_of_real_digits_carries_over_to_another_scanner():
    if not (REAL_DATA / "usps").exists():
        pytest.skip("the digits of MNIST and USPS are absent")
    torch.manual_seed(0)
    data, (x, y) = DataLoader(TensorDataset(*slanted_digits("mnist")), 32), slanted_digits("usps")
    plain, adapted = (
        fit(Regressor(convolutions, 0.005), *callbacks, data=data, max_epochs=4).error(x[1::2], y[1::2])
        for callbacks in ([], [PMHCallback(unlabelled=x[::2])])
    )
    assert adapted < min(0.75 * plain, y.var())  # writers slant their digits too, so even MNIST's error is 0.13
