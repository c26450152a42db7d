"""GTA5's and Cityscapes' folders. Both number their classes with Cityscapes' label ids."""

import re
from pathlib import Path
from typing import NamedTuple

from pmh_tasks.common import archives
from pmh_tasks.common.layout import Layout, find
from pmh_tasks.vision.images import image_names

from pmh_lightning.domains.listing import visible_entries
from pmh_lightning.errors import PMHError

LAYOUT = Layout(
    "GTA5 and Cityscapes",
    "Get GTA5 from https://download.visinf.tu-darmstadt.de/data/from_games/, and Cityscapes from "
    "https://www.cityscapes-dataset.com/. Links to folders elsewhere will do.",
    """
    GTA5/
      images/00001.png  (or 01_images.zip to 10_images.zip)
      labels/00001.png  (or 01_labels.zip to 10_labels.zip)
    cityscapes/
      leftImg8bit/      (or leftImg8bit_trainvaltest.zip)
        train/aachen/aachen_000000_000019_leftImg8bit.png
        val/
      gtFine/           (or gtFine_trainvaltest.zip)
        train/aachen/aachen_000000_000019_gtFine_labelIds.png
        val/
    """,
)
_ARCHIVES = {
    "images": "[01][0-9]_images.zip",
    "labels": "[01][0-9]_labels.zip",
    "leftImg8bit": "leftImg8bit_trainvaltest.zip",
    "gtFine": "gtFine_trainvaltest.zip",
}
_FRAME = re.compile(r"(?i)(\d{5})\.\w+")


class Scene(NamedTuple):
    image: str
    labels: str


def unpack(root: Path) -> None:
    """Leaves alone an archive that the user has unpacked, into the folder that it lies in."""
    for folder, pattern in _ARCHIVES.items():
        for archive in list(find(root, pattern)):
            if not (archive.parent / folder).is_dir():
                archives.unpack(archive)


def gta5(root: Path) -> list[Scene]:
    """In the order of the frames."""
    images, labels = _frames(root, "images"), _frames(root, "labels")
    return _paired(images, labels, "Unpack each of GTA5's NN_labels.zip beside its NN_images.zip.")


def cityscapes(root: Path, split: str) -> list[Scene]:
    """City by city."""
    images = _by_city(root, "leftImg8bit", split, "_leftImg8bit.")
    labels = _by_city(root, "gtFine", split, "_gtFine_labelIds.")
    return _paired(images, labels, "Unpack gtFine_trainvaltest.zip again.")


def _frames(root: Path, kind: str) -> dict[str, str]:
    """Each of GTA5's ten archives may have been unpacked into a folder of its own."""
    frames: dict[str, str] = {}
    for folder in filter(Path.is_dir, find(root, kind)):
        for match in filter(None, map(_FRAME.fullmatch, image_names(folder))):
            frames.setdefault(match[1], f"{folder}/{match[0]}")
    if not frames:
        raise LAYOUT.missing(root, f"{kind}/ of GTA5")
    return frames


def _by_city(root: Path, kind: str, split: str, ending: str) -> dict[str, str]:
    for folder in (folder for top in find(root, kind) for folder in find(top, split) if folder.is_dir()):
        paths = {
            name.lower().partition(ending.lower())[0]: f"{city.path}/{name}"
            for city in visible_entries(folder)
            if city.is_dir()
            for name in image_names(Path(city))
            if ending.lower() in name.lower()
        }
        if paths:
            return paths
    raise LAYOUT.missing(root, f"{kind}/{split}/CITY/*{ending}png of Cityscapes")


def _paired(images: dict[str, str], labels: dict[str, str], advice: str) -> list[Scene]:
    absent = images.keys() - labels.keys()
    if absent:
        raise PMHError(f"`data.root`: {len(absent)} images have no labels, such as {images[min(absent)]}. {advice}")
    return [Scene(images[name], labels[name]) for name in sorted(images)]
