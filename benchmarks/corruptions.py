"""Trains on CIFAR-10 with ``PMHCallback()`` and with its rivals, and scores each under corruptions that none has seen.

The same command resumes, within a run too. It keeps the figures in benchmarks/corruptions.json, and prints the table.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from types import MethodType
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from pmh_tasks.cifar10.data import CIFAR10Data
from pmh_tasks.cifar10.model import ResNet18
from timm.data.auto_augment import AugMixAugment, augmix_ops
from timm.loss import JsdCrossEntropy
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchvision.transforms import v2

from pmh_lightning import PMHCallback
from pmh_lightning._trainers import QUIET, lightning_hushed
from pmh_lightning.report.tables import Table

RESULTS = Path(__file__).with_suffix(".json")
#: The 15 kinds that CIFAR-10-C's mean is taken over. The published folder holds four more, for validation.
KINDS = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)


def five_layers() -> ResNet18:
    """ResNet-18's training with a backbone that learns more in a CPU's minute than a narrow ResNet does."""
    model = ResNet18(width=12, learning_rate=0.2)
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((3, 24, 2), (24, 48, 2), (48, 48, 1), (48, 96, 2), (96, 96, 1)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    model.backbone = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return model.to(memory_format=torch.channels_last)


@dataclass(frozen=True)
class Size:
    model: Callable[[], ResNet18]
    epochs: int
    train_images: int | None


#: AugMix's loss needs a network that can fit its images, so the reduced run has few of them, for many epochs.
SIZES = {"reduced": Size(five_layers, 40, 5000), "full": Size(ResNet18, 200, None)}


@dataclass(frozen=True)
class Method:
    """``views`` are the augmentations that the loader applies to each image. Three are compared by AugMix's loss."""

    title: str
    callback: dict[str, Any] | None = None
    views: tuple[Callable[[Tensor], Tensor], ...] = ()


def _through_pillow(augmentation: Any) -> Callable[[Tensor], Tensor]:
    """Its operations are several times as fast there on one small image."""
    return v2.Compose([v2.ToPILImage(), augmentation, v2.PILToTensor()])


# As its authors do, this leaves out the operations that are among the corruptions, and draws each one's severity.
_AUGMIX_OPERATIONS = [
    *("AutoContrast", "Equalize", "PosterizeIncreasing", "SolarizeIncreasing"),
    *("Rotate", "ShearX", "ShearY", "TranslateXRel", "TranslateYRel"),
]
_AUGMIX = _through_pillow(AugMixAugment(augmix_ops(3, {"magnitude_std": float("inf")}, _AUGMIX_OPERATIONS)))
METHODS = {
    "plain": Method("plain training"),
    "pmh": Method("PMHCallback()", {}),
    "mixture_quarter": Method("its mixture alone, on a quarter of the images", {"arm": "augment", "fraction": 0.25}),
    "mixture_half": Method("its mixture alone, on half of them", {"arm": "augment", "fraction": 0.5}),
    "mixture_all": Method("its mixture alone, on all of them", {"arm": "augment", "fraction": 1}),
    "trivial_augment": Method("TrivialAugment", views=(_through_pillow(v2.TrivialAugmentWide()),)),
    "augmix": Method("AugMix without its loss", views=(_AUGMIX,)),
    "augmix_jsd": Method("AugMix with its loss", views=(v2.Identity(), _AUGMIX, _AUGMIX)),
}


class InViews(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, images: Any, views: tuple[Callable[[Tensor], Tensor], ...]) -> None:
        self._images, self._views = images, views

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, label = self._images[index]
        return torch.stack([view(image) for view in self._views]), label


class AugmentedData(CIFAR10Data):
    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> tuple[Tensor, Tensor]:
        """The views follow each other in one batch, as timm's loss expects."""
        images, labels = batch
        return images.transpose(0, 1).flatten(0, 1) if images.ndim == 5 else images, labels


def consistency_step(model: ResNet18, batch: Any) -> Tensor:
    return JsdCrossEntropy(num_splits=3, alpha=12, smoothing=0)(model(batch[0]), batch[1])


def corrupted_sets(path: Path) -> Iterator[tuple[Tensor, Tensor]]:
    """Equally large parts of the corrupted test images: the published arrays in a folder, or one file of a sample."""
    if path.is_dir():
        parts: Any = ((np.load(path / f"{kind}.npy"), np.load(path / "labels.npy")) for kind in KINDS)
    else:
        with np.load(path) as sample:
            parts = [(sample["x"], sample["y"])]
    for images, labels in parts:
        yield torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(labels).long()


@torch.no_grad()
def accuracy(model: ResNet18, data: CIFAR10Data, images: Tensor, labels: Tensor) -> float:
    batches = (data.on_after_batch_transfer([part.to(model.device)], 0)[0] for part in images.split(250))
    guesses = torch.cat([model(batch).argmax(dim=1).cpu() for batch in batches])
    return 100 * float((guesses == labels).float().mean())


def run(method: Method, size: Size, seed: int, options: argparse.Namespace, folder: Path) -> dict[str, float]:
    seed_everything(seed, workers=True, verbose=False)
    model: Any = size.model()
    if len(method.views) > 1:
        model.training_step = MethodType(consistency_step, model)
    data: Any = AugmentedData(options.data, num_workers=options.workers, train_images=size.train_images)
    data.prepare_data()
    data.setup("fit")
    if method.views:
        data.train_set = InViews(data.train_set, method.views)
    clock = Clock()
    callbacks = [clock, ModelCheckpoint(folder, "last", enable_version_counter=False)]
    callbacks += [] if method.callback is None else [PMHCallback(**method.callback)]
    on_gpu = torch.cuda.is_available()
    settings: dict[str, Any] = {"devices": 1, "precision": "bf16-mixed" if on_gpu else "32-true", **QUIET}
    trainer = Trainer(max_epochs=size.epochs, callbacks=callbacks, logger=False, limit_val_batches=0, **settings)
    last = folder / "last.ckpt"
    trainer.fit(model, data, ckpt_path=last if last.exists() else None)
    model.to(trainer.strategy.root_device).eval()
    corrupted = fmean(accuracy(model, data, *part) for part in corrupted_sets(options.corrupted))
    found = {"clean": accuracy(model, data, *data.test_set.tensors), "corrupted": corrupted, "seconds": clock.seconds}
    return {name: round(value, 2) for name, value in found.items()}


class Clock(Callback):
    """The time that training has taken. On a CPU it is this process's own, which other work does not lengthen."""

    seconds = 0.0

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._now = time.process_time if pl_module.device.type == "cpu" else time.perf_counter
        self._start = self._now()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.seconds += self._now() - self._start

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seconds = state_dict["seconds"]


def table(runs: dict[str, list[dict[str, float]]]) -> Table:
    """The mean and the standard deviation over seeds, and the mean time over that of plain training."""

    def cell(name: str, column: str) -> str:
        values = [run[column] for run in runs[name]]
        return f"{np.mean(values):.1f}" + (f" ± {np.std(values, ddof=1):.1f}" if len(values) > 1 else "")

    times = {name: np.mean([run["seconds"] for run in runs[name]]) for name in METHODS if runs.get(name)}
    rows = []
    for name, seconds in times.items():
        ratio = f"{seconds / times['plain']:.2f}" if "plain" in times else ""
        rows.append([METHODS[name].title, str(len(runs[name])), cell(name, "clean"), cell(name, "corrupted"), ratio])
    return Table("corruptions", ["", "seeds", "clean, %", "corrupted, %", "time"], rows)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.corruptions", description=__doc__)
    parser.add_argument("--data", default="data/cifar10", help="CIFAR-10, which is fetched into the default folder")
    parser.add_argument("--corrupted", type=Path, required=True, help="CIFAR-10-C's folder, or a sample as .npz")
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS, help="by default, all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=8 if torch.cuda.is_available() else 0, help="for the loader")
    parser.add_argument("--work", type=Path, default=Path("runs/corruptions"), help="a folder for the checkpoints")
    parser.add_argument("--results", type=Path, default=RESULTS, help="by default, the published results")
    options = parser.parse_args(argv)
    files = [options.corrupted / f"{name}.npy" for name in (*KINDS, "labels")]
    missing = [path for path in (files if options.corrupted.is_dir() else [options.corrupted]) if not path.exists()]
    if missing:
        parser.error(f"--corrupted: {missing[0]} does not exist. Give the folder of CIFAR-10-C, unpacked.")
    results = json.loads(options.results.read_bytes()) if options.results.exists() else {}
    runs = results.setdefault(options.size, {})
    for seed in range(options.seeds):
        for name in options.methods:
            if len(runs.setdefault(name, [])) <= seed:
                folder = options.work / options.size / f"{name}-{seed}"
                runs[name].append(run(METHODS[name], SIZES[options.size], seed, options, folder))
                options.results.write_text(json.dumps(results) + "\n")
    print(table(runs).markdown())


if __name__ == "__main__":
    with lightning_hushed():
        main()
