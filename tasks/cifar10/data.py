from functools import partial
from pathlib import Path
from typing import Any

import torch
from pmh_tasks.cifar10 import files
from pmh_tasks.common.public import may_download
from pmh_tasks.common.subsets import first_rows
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset
from torchvision.datasets import CIFAR10
from torchvision.transforms import v2

from pmh_lightning.bases import Shifted, SplitDataModule
from pmh_lightning.errors import PMHError

MEAN = (0.4914, 0.4822, 0.4465)
STD = (0.2470, 0.2435, 0.2616)
_DEFAULT_ROOT = "data/cifar10"
_PADDING = 4
_NOISE_LEVELS = (0.05, 0.1, 0.15, 0.2)
_VAL_SHARE = 0.1


class CIFAR10Data(SplitDataModule):
    """CIFAR-10 (Krizhevsky, 2009), normalised, with random crops and flips in training.

    Args:
        root: The folder that holds the official binary or Python layout, unpacked or as the archive.
        download: Whether to fetch the data if ``root`` lacks it. By default it is fetched only into the default
            ``root``, so that a mistyped path is reported.
        batch_size: The number of images in a batch.
        num_workers: The number of processes that load data. With 0, the main process loads it.
        train_images: The number of images to train on, for a reduced run. By default all are used.
    """

    def __init__(
        self,
        root: str = _DEFAULT_ROOT,
        download: bool | None = None,
        batch_size: int = 128,
        num_workers: int = 0,
        train_images: int | None = None,
    ) -> None:
        super().__init__(batch_size, num_workers)
        self.save_hyperparameters(ignore=["root", "download", "num_workers"])
        self._root = Path(root).expanduser()
        self._download = may_download(self._root, _DEFAULT_ROOT, download)
        self._train_images = train_images

    def prepare_data(self) -> None:
        if files.find(self._root) is not None:
            return
        if not self._download:
            raise files.not_found(self._root)
        try:
            CIFAR10(self._root, download=True)
        except (OSError, RuntimeError) as error:
            raise PMHError(
                f"CIFAR-10 could not be downloaded ({error}). Give a local copy as `--data.root`."
            ) from error

    def setup(self, stage: str) -> None:
        if hasattr(self, "test_set"):
            return
        source = files.find(self._root)
        if source is None:
            raise files.not_found(self._root)
        (images, labels), test = files.read(source)
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        val, train = order.tensor_split([round(_VAL_SHARE * len(order))])
        train = first_rows("train_images", self._train_images, train)
        self.train_set = _CroppedAndFlipped(images[train], labels[train])
        self.val_set = TensorDataset(images[val], labels[val])
        self.test_set = TensorDataset(*test)

    def shifted(self, dataset: Dataset[Any]) -> dict[str, Dataset[Any]]:
        return {f"noise_{sigma}": Shifted(dataset, partial(_with_noise, sigma)) for sigma in _NOISE_LEVELS}

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> tuple[Tensor, ...]:
        """Images travel as bytes, and are normalised a batch at a time on the device."""
        images, *rest = batch
        images = self.in_precision(v2.functional.normalize(images / 255, list(MEAN), list(STD)))
        return images.contiguous(memory_format=torch.channels_last), *rest


def _with_noise(sigma: float, item: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """``sigma`` is for pixels that run from 0 to 1. They are clamped, but not rounded to bytes again."""
    image, label = item
    return (image + 255 * sigma * torch.randn(image.shape)).clamp(0, 255), label


class _CroppedAndFlipped(Dataset[tuple[Tensor, Tensor]]):
    """Crops are views of images that were padded once: transforms that pad each one cost as much as a small model."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self._padded, self._labels = v2.functional.pad(images, [_PADDING]), labels

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        shifts = 2 * _PADDING + 1
        top, left, flip = torch.randint(2 * shifts, (3,)).tolist()
        top, left = top % shifts, left % shifts
        image = self._padded[index, :, top : top + 32, left : left + 32]
        return image.flip(-1) if flip % 2 else image, self._labels[index]
