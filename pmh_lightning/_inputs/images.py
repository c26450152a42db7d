"""The images in a folder, and the square of pixels that a model sees of each."""

from collections import Counter
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from pmh_lightning._inputs.limits import MOST_PIXELS
from pmh_lightning._inputs.listing import files_in
from pmh_lightning._inputs.notes import listed, note
from pmh_lightning.errors import PMHError

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif")


def read_image(path: str | Path) -> Image.Image:
    try:
        with opened(path) as image:
            return as_rgb(image)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise _damaged(path, error) from error


def as_rgb(image: Image.Image) -> Image.Image:
    """With 8 bits a channel, whether it is grey, CMYK, RGBA or 16-bit."""
    if image.mode.startswith("I"):  # Pillow would clip these at 255
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
    return image.convert("RGB")


def opened(path: str | Path) -> Image.Image:
    """Only its header is read. Our limit on pixels takes the place of Pillow's, which a phone's photograph can pass."""
    pillows, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        image = Image.open(path)
    except (OSError, SyntaxError) as error:
        raise _damaged(path, error) from error
    finally:
        Image.MAX_IMAGE_PIXELS = pillows
    if image.width * image.height > MOST_PIXELS:
        image.close()
        raise PMHError(
            f"{path} has {image.width:,} × {image.height:,} pixels, and the limit is {MOST_PIXELS:,}. Scale it down."
        )
    return image


def square(image: Image.Image, size: int) -> Tensor:
    """Bytes of shape ``(3, size, size)``, from the middle. It is upright, as a photograph is only by its metadata."""
    fitted = ImageOps.fit(ImageOps.exif_transpose(image), (size, size))
    return torch.from_numpy(np.array(fitted)).permute(2, 0, 1)


def images_in(root: Path) -> list[Path]:
    """The images in a folder at any depth, in the order of their names."""
    if not root.is_dir():
        raise PMHError(f"{root} is not a folder. Give a folder of images.")
    images: list[Path] = []
    others: Counter[str] = Counter()
    for path in files_in(root):
        if path.suffix.lower() in _SUFFIXES:
            images.append(path)
        elif path.name.lower() not in ("thumbs.db", "desktop.ini"):
            others[path.suffix.lower() or path.name] += 1
    kinds = f"{others.total():,} files of the kinds {listed(others)}"
    if not images:
        raise PMHError(
            f"{root} holds no JPEG, PNG, BMP, WebP, TIFF or GIF images" + (f", only {kinds}." if others else ".")
        )
    if others:
        note(f"Some files of {root.name} are left out, as they are not images that can be read: {kinds}.")
    return images


def _damaged(path: str | Path, error: Exception) -> PMHError:
    return PMHError(f"{path} is not a whole image ({error}). Download or unpack it again.")
