"""Image files: those in a folder, and the square of pixels that a model sees of each."""

import math
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, PngImagePlugin
from torch import Tensor
from torch.utils.data import Dataset

from pmh_lightning.domains.limits import MOST_PIXELS
from pmh_lightning.domains.listing import files_in
from pmh_lightning.errors import PMHError, listed, note

__all__ = ["ImageFiles", "read_image"]

#: The values that become black and white, in an image that has more than 8 bits a channel.
Levels = Sequence[float]

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif")
_ENDINGS = (b"\xff\xd9", b"IEND\xaeB`\x82")  # of a whole JPEG, and of a whole PNG
_SIXTEEN_BITS = (0, 2**16 - 1)
_MOST_IMAGES_MEASURED = 200
#: A drawing whose every visible pixel is at least this bright would vanish on white.
_WHITE_INK = 224
#: By the EXIF orientation, what turns an image upright.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(path: str | Path) -> Image.Image:
    """Read an image as RGB with 8 bits a channel, whatever it is stored as.

    What is transparent becomes white, and 16 bits are taken to be used in full. It is not turned by its metadata.

    Args:
        path: The file of the image.

    Returns:
        The image.

    Example:
        >>> import tempfile
        >>> path = Path(tempfile.mkdtemp(), "clear.png")
        >>> Image.new("RGBA", (1, 1)).save(path)
        >>> read_image(path).getpixel((0, 0))
        (255, 255, 255)
    """
    with _opened(path) as image:
        return _as_rgb(image, _SIXTEEN_BITS)


def square(given: str | Path | Image.Image, size: int, levels: Levels | None) -> Tensor:
    """Bytes of shape ``(3, size, size)``, from the middle. It is upright, as a photograph is only by its metadata."""
    if not isinstance(given, Image.Image):
        with _opened(given) as image:
            return square(image, size, levels)
    image = _as_rgb(given, levels)
    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # odd metadata can fail in any way
        image = image.transpose(_TURNS[given.getexif()[ExifTags.Base.Orientation]])
    return torch.from_numpy(np.array(ImageOps.fit(image, (size, size)))).permute(2, 0, 1)


def levels_of(paths: Sequence[Path]) -> Levels | None:
    """One scale for all that have more than 8 bits a channel, or None if none has. Each file's header is checked."""
    deep = []
    for path in paths:
        with _opened(path) as image:
            if _is_deep(image):
                deep.append(path)
    if not deep:
        return None
    low, high, are_whole = math.inf, -math.inf, True
    for path in deep[:: math.ceil(len(deep) / _MOST_IMAGES_MEASURED)]:
        with _opened(path) as image:
            values = _deep_values(image)
        finite = values[np.isfinite(values)].astype(float)
        low, high = min(low, finite.min(initial=math.inf)), max(high, finite.max(initial=-math.inf))
        are_whole &= values.dtype.kind != "f"
    return _round_levels(float(low), float(high), are_whole) if low < high else _SIXTEEN_BITS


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


class ImageFiles(Dataset[tuple[Any, ...]]):
    """The base class of data sets that read image files one at a time.

    A subclass's items start with a ``uint8`` image, and end with their index, by which DDP's repeats are dropped.

    Args:
        paths: The file of each item.

    Example:
        >>> ImageFiles(["cat.jpg", "dog.jpg"]).path(1)
        'dog.jpg'
    """

    def __init__(self, paths: Iterable[str]) -> None:
        # In one array: a forked worker copies a list's strings as it touches their reference counts.
        self._paths = np.array([os.fsencode(path) for path in paths], dtype=np.bytes_)

    def __len__(self) -> int:
        return len(self._paths)

    def path(self, row: int) -> str:
        """Look up the file of an item.

        Args:
            row: The index of the item.

        Returns:
            The path of its file.
        """
        return os.fsdecode(self._paths[row])

    def require_whole(self) -> None:
        """Name a truncated file now, rather than after training. Only those with an unusual end are decoded."""
        for path in np.unique(self._paths):
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                file.seek(max(0, file.seek(0, os.SEEK_END) - 8))
                if not file.read().endswith(_ENDINGS):
                    read_image(os.fsdecode(path))


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    """Our limit on pixels takes the place of Pillow's, and of its limit on a block of text. Photographs pass both."""
    pillows = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
    Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = None, PngImagePlugin.MAX_TEXT_MEMORY
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")  # of odd metadata
            with Image.open(path) as image:
                if image.width * image.height > MOST_PIXELS:
                    raise PMHError(
                        f"{path} has {image.width:,} × {image.height:,} pixels, and the limit is {MOST_PIXELS:,}. "
                        "Scale it down."
                    )
                yield image
    except PMHError:
        raise
    except Exception as error:  # a damaged file can fail in any way
        raise PMHError(f"{path} is not a whole image ({error}). Download or unpack it again.") from error
    finally:
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = pillows


def _as_rgb(image: Image.Image, levels: Levels | None) -> Image.Image:
    if _is_deep(image):
        if levels is None:
            raise PMHError(
                f"{getattr(image, 'filename', '') or 'An image'} has more than 8 bits a channel, and the model saw no "
                "such image, so its scale is not known. Save it with 8 bits, or run a study that has such images."
            )
        scaled = (np.nan_to_num(_deep_values(image).astype(np.float32)) - levels[0]) * (255 / (levels[1] - levels[0]))
        colours = Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8)).convert("RGB")
        if image.mode != "RGBA":
            return colours
        image = Image.merge("RGBA", [*colours.split(), image.getchannel("A")])
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    pixels = np.asarray(image)
    visible = pixels[pixels[..., 3] > 0, :3]
    is_white_ink = len(visible) and visible.min() >= _WHITE_INK
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_white_ink else "white"), image).convert(
        "RGB"
    )


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F")) or _has_deep_colours(image)


def _has_deep_colours(image: Image.Image) -> bool:
    """Pillow opens these as 8 bits, and only the way in which it will unpack them tells."""
    tiles = getattr(image, "tile", [])
    return image.mode in ("RGB", "RGBA") and bool(tiles) and _raw_mode(tiles[0]).startswith(f"{image.mode};16")


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _deep_values(image: Image.Image) -> np.ndarray:
    if not _has_deep_colours(image):
        return np.asarray(image)
    # Pillow keeps each value's high byte. Told that the bytes are in the other order, it keeps the low one.
    with Image.open(image.filename) as again:  # type: ignore[attr-defined]
        swapped = _raw_mode(again.tile[0])[:-1] + ("L" if _raw_mode(again.tile[0]).endswith("B") else "B")
        again.tile = [
            tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
            for tile in again.tile
        ]
        return (np.asarray(image).astype(np.uint16) << 8 | np.asarray(again))[..., :3]


def _round_levels(low: float, high: float, are_whole: bool) -> Levels:
    """The whole range of so many bits, or 0 to 1, if the values fill much of it, and else round numbers around them."""
    usual = 2 ** max(math.ceil(math.log2(high + 1)), 8) - 1 if high > 1 else 255 if are_whole else 1
    if low >= 0 and high - low > usual / (8 if usual <= 255 else 2):
        return [0, usual]
    step = 2.0 ** math.floor(math.log2((high - low) / 8))
    return [math.floor(low / step) * step, math.ceil(high / step) * step]
