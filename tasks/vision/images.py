"""Image files, read one at a time."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.v2.functional import pil_to_tensor

from pmh_lightning._inputs.images import read_image
from pmh_lightning._inputs.listing import visible_entries

_SUFFIXES = (".jpg", ".jpeg", ".png")
_ENDINGS = (b"\xff\xd9", b"IEND\xaeB`\x82")  # of a whole JPEG, and of a whole PNG


def image_names(folder: Path) -> list[str]:
    """Sorted, and without what else gathers in such folders, such as Thumbs.db."""
    return [entry.name for entry in visible_entries(folder) if is_image(entry.name)]


def is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


class ImageFiles(Dataset[tuple[Any, ...]]):
    """A subclass's items start with a ``uint8`` image, and end with their index, by which DDP's repeats are dropped."""

    def __init__(self, paths: Iterable[str]) -> None:
        # In one array: a forked worker copies a list's strings as it touches their reference counts.
        self._paths = np.array([os.fsencode(path) for path in paths], dtype=np.bytes_)

    def __len__(self) -> int:
        return len(self._paths)

    def path(self, row: int) -> str:
        return os.fsdecode(self._paths[row])

    def require_whole(self) -> None:
        """Names a truncated file now, rather than after training. Only those with an unusual end are decoded."""
        for path in np.unique(self._paths):
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                file.seek(max(0, file.seek(0, os.SEEK_END) - 8))
                if not file.read().endswith(_ENDINGS):
                    read_image(os.fsdecode(path))


class LabelledImages(ImageFiles):
    """Its items are ``(image, the image's value in each column, index)``."""

    def __init__(self, paths: Iterable[str], transform: Callable[[Image.Image], Image.Image], *columns: Tensor) -> None:
        super().__init__(paths)
        self._transform, self.columns = transform, columns

    def __getitem__(self, row: int) -> tuple[Any, ...]:
        image = pil_to_tensor(self._transform(read_image(self.path(row))))
        return image, *(column[row] for column in self.columns), row
