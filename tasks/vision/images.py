"""Image files, read one at a time."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from pmh_lightning.domains.images.files import ImageFiles, read_image
from pmh_lightning.domains.listing import visible_entries

_SUFFIXES = (".jpg", ".jpeg", ".png")


def image_names(folder: Path) -> list[str]:
    """Sorted, and without what else gathers in such folders, such as Thumbs.db."""
    return [entry.name for entry in visible_entries(folder) if is_image(entry.name)]


def is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


class LabelledImages(ImageFiles):
    """Its items are ``(image, the image's value in each column, index)``."""

    def __init__(self, paths: Iterable[str], transform: Callable[[Image.Image], Image.Image], *columns: Tensor) -> None:
        super().__init__(paths)
        self._transform, self.columns = transform, columns

    def __getitem__(self, row: int) -> tuple[Any, ...]:
        image = pil_to_tensor(self._transform(read_image(self.path(row))))
        return image, *(column[row] for column in self.columns), row
