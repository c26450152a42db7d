"""A user's programs, which run unchanged under each version. Names that the first version lacks are imported late."""

from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from pmh_lightning import PMHCallback
from pmh_lightning.nuisance import Isotropic, Subspace

TRAINER = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def normal(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def loader(seed=0, shift=0.0):
    """Rows, their classes and their environments."""
    x = normal(seed, 48, 6)
    return DataLoader(TensorDataset(x + shift * normal(9, 48, 1), x[:, :3].argmax(1), (x[:, 5] > 0).long()), 8)


class Model(L.LightningModule):
    def __init__(self, dropout=0.0):
        super().__init__()
        layers = [nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(dropout)]
        self.backbone, self.head = nn.Sequential(*layers), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.backbone(x))

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def test_step(self, batch):
        self.log("test/loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def subspace():
    return Subspace(normal(1, 2, 6), [0.9, 0.4], eigengap=2.5)


def composed():
    from pmh_lightning import estimate
    from pmh_lightning.nuisance import AtTokens, ByLayer, InPixels, PerPosition

    estimated = estimate.from_pairs(normal(2, 40, 6), normal(2, 40, 6) + normal(3, 40, 1), rank=1)
    pixels = InPixels(Isotropic(0.1), mean=[0.4, 0.5], std=[0.2, 0.3], clamp=(0, 1))
    return ByLayer({"a": estimated + pixels, "b": AtTokens(PerPosition(subspace(), shared=True), [3, 5])})


def callbacks(run):
    if run in ("matched", "signal"):
        return [PMHCallback(subspace(), arm=run, weight=3.0)]
    if run == "paired":
        return [PMHCallback(subspace(), arm="wrong", scheme="paired"), PMHCallback(Isotropic(0.3), scheme="paired")]
    from pmh_lightning.callbacks import GroupDRO, Projection
    from pmh_lightning.estimate import Estimated

    estimated = Estimated("domains", target=loader(1, shift=2.0), rank=1)
    return {
        "estimated": [PMHCallback(estimated)],
        "dropout": [PMHCallback(subspace())],
        "projection": [Projection(estimated)],
        "group_dro": [GroupDRO(environment=2, environments=2)],
    }[run]


def train(run, *further, ckpt_path=None):
    """Three epochs. A resumed run has another seed, so all that it knows must come from the checkpoint."""
    torch.manual_seed(0 if ckpt_path is None else 1)
    model = Model(dropout=0.3 if run == "dropout" else 0.0)
    seeding = L.pytorch.callbacks.LambdaCallback(on_train_batch_start=lambda t, *_: torch.manual_seed(t.global_step))
    all_callbacks = [seeding, *callbacks(run), *further]
    trainer = L.Trainer(max_epochs=3, callbacks=all_callbacks, enable_checkpointing=False, **TRAINER)
    trainer.fit(model, loader(), ckpt_path=ckpt_path)
    return model.state_dict()


def python_study(out, seeds):
    from pmh_lightning.estimate import Estimated
    from pmh_lightning.study import study

    nuisance = Estimated("domains", target=loader(1, shift=2.0))
    options = {"out": out, "seeds": seeds, "shift": subspace(), "trainer": TRAINER | {"max_epochs": 2}}
    return study(Model, lambda: (loader(), loader(2)), nuisance, **options)


def study_command(out, seeds):
    small = "--model.width 6 --data.batch_size 128 --trainer.max_epochs 1 --trainer.logger false"
    return f"study digits --out {out} --seeds {seeds} --arms erm matched {small}".split()


def features(seed):
    from pmh_lightning import adapters

    data = DataLoader(TensorDataset(*loader(seed).dataset.tensors[:2]), 48)
    return adapters.extract(frozen_encoder(), data, subspace(), draws=2, cache=None, progress=False)


def frozen_encoder():
    """Its weights are exact in binary, so their digest is the same on every processor."""
    encoder = nn.Sequential(nn.Linear(6, 5, bias=False), nn.Tanh())
    encoder[0].weight.data = (normal(4, 5, 6) * 4).round() / 8
    return encoder


def cached_features(cache, encoder):
    from pmh_lightning import adapters

    x = (normal(5, 12, 6) * 8).round() / 8
    return adapters.extract(encoder, x, lambda row: row.flip(0), draws=1, cache=cache, progress=False)


TABLES = [
    *("tables", "--data.source", "source.csv", "--data.deployment", "deployment.csv", "--model.width", "4"),
    *("--trainer.max_steps", "20", "--trainer.val_check_interval", "20", "--trainer.logger", "false"),
]


def write_tables():
    """Each has ids, a category, a gap, and copies of some rows."""
    for name, offset in (("source", 0), ("deployment", 2)):
        lines = ["sample_id,a,b,c,site,label"]
        for row, (a, b, c, site) in enumerate(normal(offset, 50, 4).tolist()):
            values = f"{a + offset:.3f},{b:.3f},{'' if row == 3 else f'{c:.3f}'},{'north' if site > 0 else 'south'}"
            lines += [f"{name[0]}{row}{copy},{values},{'yes' if a + b > 0 else 'no'}" for copy in "ab"[: 1 + (row < 5)]]
        Path(f"{name}.csv").write_text("\n".join(lines) + "\n")


def table_study_command(out):
    return ["study", *TABLES, "--out", out, "--seeds", "1", "--arms", "erm", "projection", "linear", "adapted"]


def write_images():
    from PIL import Image

    for row, pixels in enumerate((normal(7, 50, 8, 8, 3) * 30 + 100).clamp(0, 175).byte()):
        folder = Path("field") if row >= 40 else Path("photos", ["dark", "light"][row % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels + 80 * (row % 2)).numpy()).save(folder / f"{row}.png")
