"""Small modules, data and trainers that many tests share."""

import copy

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from pmh_lightning import PMHCallback
from pmh_lightning.nuisance import Nuisance, Transform

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
EXACT = {"fraction": 1, "weight": 0.7, "cap": None, "warmup": 0, "ramp": 0, "normalize": False}


def wobble(x):
    """A perturbation with no randomness, which a hand-written module can repeat."""
    return x + 0.3 * torch.sin(3 * x + 1)


def exact(scheme="mixed", **options):
    return PMHCallback(Transform(wobble), scheme=scheme, **EXACT | options)


class Recorded(Nuisance):
    """Keeps the rows that it was asked about, and the δ that it gave."""

    def __init__(self, nuisance):
        self.nuisance, self.rows, self.deltas = nuisance, [], []

    def sample(self, x, generator=None):
        self.rows.append(x.clone())
        self.deltas.append(self.nuisance.sample(x, generator))
        return self.deltas[-1]


def mlp(*between):
    """From 6 numbers to 8, with a copy of ``between`` after each linear layer."""
    return nn.Sequential(nn.Linear(6, 8), *copy.deepcopy(between), nn.Tanh(), nn.Linear(8, 8), *copy.deepcopy(between))


class Net(L.LightningModule):
    """Knows nothing of PMH. Every instance starts from the same weights."""

    def __init__(self, *between, lr=0.1):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            self.backbone = mlp(*between)
            self.head = nn.Linear(8, 3)
        self.lr = lr

    def forward(self, x):
        return self.head(self.backbone(x))

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.cross_entropy(self(x), y)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        x, y = batch
        self.log("accuracy", (self(x).argmax(1) == y).float().mean())

    def test_step(self, batch, batch_idx):
        self.validation_step(batch, batch_idx)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class ByHand(Net):
    """``Net`` with the penalty of ``exact(scheme)`` written out."""

    def __init__(self, scheme, *between, **options):
        super().__init__(*between, **options)
        self.scheme = scheme

    def training_step(self, batch, batch_idx):
        return sum(self.loss_and_penalty(*batch))

    def loss_and_penalty(self, x, y):
        clean, perturbed = self.backbone(x), self.backbone(wobble(x))
        loss = F.cross_entropy(self.head(perturbed if self.scheme == "mixed" else clean), y)
        return loss, 0.7 * squared_distance(clean.detach() if self.scheme == "mixed" else clean, perturbed)


def squared_distance(a, b):
    dtype = torch.promote_types(a.dtype, torch.float32)
    return (b.to(dtype) - a.to(dtype)).flatten(1).pow(2).sum(1).mean()


def rows(count=32, seed=0):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :3].argmax(1)


def loader(count=32, batch_size=8, **options):
    return DataLoader(TensorDataset(*rows(count)), batch_size, **options)


def batches(*items):
    """A loader of ready-made batches."""
    return DataLoader(items, batch_size=None, collate_fn=_unchanged)


def _unchanged(batch):
    return batch


def trainer(*callbacks, **options):
    return L.Trainer(callbacks=list(callbacks), **{"accelerator": "cpu", "max_epochs": 2} | QUIET | options)


def fit(module, *callbacks, data=None, **options):
    torch.manual_seed(5)
    trainer(*callbacks, **options).fit(module, loader() if data is None else data)
    return module


def weights(module):
    return torch.cat([parameter.detach().flatten().cpu() for parameter in module.parameters()])


def assert_same_training(found, expected, atol=2e-6):
    torch.testing.assert_close(weights(found), weights(expected), atol=atol, rtol=0)


class History(L.Callback):
    """What was logged under ``pmh/`` at each step. It must come after the PMH callback."""

    def __init__(self):
        self.steps = []

    def on_train_batch_end(self, trainer, *args):
        self.steps.append({name: float(value) for name, value in trainer.callback_metrics.items()})

    def __getitem__(self, name):
        return [step[f"pmh/{name}"] for step in self.steps if f"pmh/{name}" in step]
