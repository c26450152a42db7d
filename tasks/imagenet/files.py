"""ImageNet (ILSVRC 2012) as folders of images, in the arrangements that its makers, Kaggle and Hugging Face ship."""

import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from pmh_tasks.common.layout import Layout, find
from pmh_tasks.imagenet import labels
from pmh_tasks.vision.images import is_image

from pmh_lightning.domains.listing import visible_entries
from pmh_lightning.errors import PMHError

LAYOUT = Layout(
    "ImageNet",
    "Get ILSVRC 2012 from https://image-net.org/download.php, as imagenet-object-localization-challenge from Kaggle, "
    "or as ILSVRC/imagenet-1k from Hugging Face.",
    """
    train/  (or ILSVRC2012_img_train.tar, or data/train-*.parquet; a test does without)
      n01440764/
        n01440764_10026.JPEG
    val/    (or ILSVRC2012_img_val.tar, or data/validation-*.parquet)
      ILSVRC2012_val_00000001.JPEG  (or in a folder for each class)
    ILSVRC2012_devkit_t12.tar.gz    (or LOC_val_solution.csv; only if val/ has no folders)
    """,
)
#: What a split's folders, or the archives that become them, are called.
NAMES = {
    "train": ("train", "ILSVRC2012_img_train", "train_images*", "train-*-of-*", "train.X*"),
    "val": ("val", "validation", "ILSVRC2012_img_val", "val_images*", "validation-*-of-*", "val.X"),
}
_SYNSET = re.compile(r"(?i)(?<![a-z0-9])n\d{8}(?!\d)")


def folders(root: Path, split: str) -> list[Path]:
    """The nearest folder of the split, with the others of its series. Kaggle's boxes have folders of the same name."""
    for path in find(root, *NAMES[split]):
        if path.is_dir() and "Annotations" not in path.relative_to(root).parts and visible_entries(path):
            return [other for other in series(path, NAMES[split]) if other.is_dir()]
    return []


def series(path: Path, patterns: Collection[str]) -> list[Path]:
    """``path`` and what lies beside it under the same pattern, as shards do."""
    pattern = next(p.lower() for p in patterns if fnmatch.fnmatch(path.name.lower(), p.lower()))
    return [Path(entry) for entry in visible_entries(path.parent) if fnmatch.fnmatch(entry.name.lower(), pattern)]


def read(root: Path, split: str, only: Collection[str] | None = None) -> dict[str, list[str]]:
    """The paths of each class's images, by its WordNet synset, such as n01440764."""
    paths: dict[str, list[str]] = defaultdict(list)
    table = None
    for synset, entry in (image for folder in folders(root, split) for image in _images(folder, None, only)):
        if synset is None and split == "val":
            table = table or labels.of_validation_images(root, LAYOUT)
            synset = table.get(entry.name.rpartition(".")[0].lower())
        if synset is None:
            raise PMHError(
                f"{entry.path} has no class: no synset, such as n01440764, is in its name or its folder's, and no "
                "table of labels lists it. Move it into its class's folder, or out of the data."
            )
        if only is None or synset in only:
            paths[synset].append(entry.path)
    if not paths:
        raise LAYOUT.missing(root, f"{split} images" + ("" if only is None else " of the classes that are tested"))
    unknown = paths.keys() - labels.synsets()
    if unknown:
        raise PMHError(
            f"{paths[min(unknown)][0]} is of the class {min(unknown)}, which is not among the 1,000 of ILSVRC 2012 "
            "that the model knows. Move such classes out of the data."
        )
    return dict(paths)


def _images(
    folder: Path, synset: str | None, only: Collection[str] | None
) -> Iterator[tuple[str | None, os.DirEntry[str]]]:
    for entry in visible_entries(folder):
        if is_image(entry.name):
            yield synset or _synset_in(entry.name), entry
        elif entry.is_dir():
            inner = _synset_in(entry.name) or synset
            if only is None or inner is None or inner in only:
                yield from _images(Path(entry), inner, only)


def _synset_in(name: str) -> str | None:
    match = _SYNSET.search(name)
    return match[0].lower() if match else None
