"""What the manual takes its reader to have: a module, generated data, and some files."""

from pathlib import Path

import numpy as np
import torch
import yaml
from lightning import LightningDataModule
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from pmh_lightning.nuisance import Subspace
from tests.support import Net

_CONFIG = {
    "model": "my_project.MyModule",
    "data": "my_project.MyDataModule",
    "pmh": {"nuisance": {"class_path": "pmh_lightning.nuisance.Isotropic", "init_args": {"sigma": 0.1}}},
}


class MyModule(Net):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential()
        self.backbone.layer1 = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh())
        self.backbone.layer2 = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Tanh())
        self.backbone.layer3 = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Tanh())

    def validation_step(self, batch, batch_idx):
        self.log("val/accuracy", self._accuracy(*batch))

    def test_step(self, batch, batch_idx):
        self.log("test/accuracy", self._accuracy(*batch))

    def _accuracy(self, x, y):
        return (self(x).argmax(1) == y).float().mean()


class MyDataModule(LightningDataModule):
    def train_dataloader(self):
        return _loader(*_images())

    val_dataloader = test_dataloader = train_dataloader

    def night_dataloader(self):
        x, y = _images()
        return _loader(_lit(x), y)


def load_encoder() -> nn.Module:
    return MyModule().backbone


def load_head() -> nn.Module:
    return MyModule().head


def names():
    """The variables that snippets use and do not define."""
    model, (x, y) = MyModule(), _images()
    return {
        **dict.fromkeys(("data", "loader", "train_loader", "val_loader"), _loader(x, y)),
        **dict.fromkeys(("x", "clean", "source"), x),
        **dict.fromkeys(("shifted", "target", "deployment"), _lit(x)),
        **dict.fromkeys(("nuisance", "subspace"), _light()),
        **dict.fromkeys(("mean", "MEAN"), (0.0, 0.0, 0.0)),
        **dict.fromkeys(("std", "STD"), (1.0, 1.0, 1.0)),
        **dict.fromkeys(("encoder", "phi"), model.backbone),
        "MyModule": MyModule,
        "MyDataModule": MyDataModule,
        "model": model,
        "head": model.head,
        "y": y,
        "task_loss": lambda inputs: F.cross_entropy(model(inputs), y),
        "rows": torch.arange(4),
        "delta": _light().sample(x[:4]),
        "weight": 1.0,
    }


def write_files():
    """Into the current folder."""
    x, y = _images()
    Path("my_config.yaml").write_text(yaml.safe_dump(_CONFIG))
    for name in ("before.pt", "after.pt"):
        torch.save(MyModule().state_dict(), name)
    torch.save({"state_dict": MyModule().state_dict()}, "mine.ckpt")
    torch.save({"version": 1, "sigma": torch.randn(8, 20).cov()}, "estimate.pt")  # as matching-pmh saves one
    _light().save("light.safetensors")
    np.savez("train.npz", x=x, y=y)
    pairs = ("first_instrument", x[:12]), ("second_instrument", _lit(x[:12]))
    for name, images in (("labelled", x), ("deployment", _lit(x)), ("new_rows", _lit(x)), *pairs):
        table = torch.cat([images.mean((2, 3)), y[: len(images), None]], 1)
        np.savetxt(f"{name}.csv", table, fmt="%g", delimiter=",", header="red,green,blue,species", comments="")
    for name, images in (("photos", x), ("from_the_field", _lit(x))):
        for row, (image, label) in enumerate(zip(images, y, strict=True)):
            (folder := Path(name, f"class_{label}")).mkdir(parents=True, exist_ok=True)
            Image.fromarray((255 * image.clamp(0, 1)).byte().permute(1, 2, 0).numpy()).save(folder / f"{row}.png")


def _images(count=48):
    """The class is the brightest channel."""
    y = torch.arange(count) % 3
    noise = torch.rand(count, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return 0.2 + 0.3 * noise + 0.3 * F.one_hot(y)[..., None, None], y


def _light():
    return Subspace(torch.ones(1, 3, 8, 8), 0.1)


def _lit(x):
    return x + 0.2 + _light().sample(x, torch.Generator().manual_seed(1))


def _loader(x, y):
    return DataLoader(TensorDataset(x, y), 24)
