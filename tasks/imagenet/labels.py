"""ImageNet's classes, and the labels of the validation images, whose names do not show them."""

from functools import cache
from pathlib import Path

import scipy.io
from pmh_tasks.common import archives
from pmh_tasks.common.layout import Layout, find
from timm.data import ImageNetInfo

from pmh_lightning.domains.tables.delimited import read_table, read_text, require_values
from pmh_lightning.errors import PMHError

_KAGGLES_TABLE = "LOC_val_solution.csv"
_DEVKIT = "ILSVRC2012_devkit_t12.tar.gz"
_DEVKITS_TABLE = "ILSVRC2012_validation_ground_truth.txt"


@cache
def synsets() -> list[str]:
    """In the order of a pretrained model's logits, which is not that of the devkit's numbers."""
    return ImageNetInfo().label_names()


def of_validation_images(root: Path, layout: Layout) -> dict[str, str]:
    """Each image's synset, by its name in lower case and without the suffix."""
    path = next(find(root, _KAGGLES_TABLE, _DEVKITS_TABLE), None)
    if path is None:
        devkit = next(find(root, _DEVKIT), None)
        if devkit is None:
            raise layout.missing(root, "labels for its validation images")
        archives.unpack(devkit)
        path = layout.require(archives.folder_for(devkit), _DEVKITS_TABLE)
    return from_kaggle(path) if path.suffix.lower() == ".csv" else _from_devkit(path)


def from_kaggle(path: Path) -> dict[str, str]:
    """A row lists an image's boxes, each as its synset and four numbers. All are of the image's class."""
    table = read_table(path, ["ImageId", "PredictionString"]).drop_duplicates()
    names, boxes = table["ImageId"], table["PredictionString"]
    require_values(path, names, names != "", "an image's name")
    found = boxes.str.lower().str.extract(r"^(\S*)", expand=False)
    require_values(path, boxes, found.isin(synsets()), "a list of boxes that starts with a synset, such as n01440764")
    require_values(path, names, ~names.duplicated(), "on one row only, or on rows that agree")
    return dict(zip(names.str.lower().str.removesuffix(".jpeg"), found, strict=True))


def _from_devkit(path: Path) -> dict[str, str]:
    """Line n holds the class of image n, as a number that meta.mat explains."""
    meta = path.with_name("meta.mat")
    try:
        classes = scipy.io.loadmat(str(meta), squeeze_me=True)["synsets"]
        by_number = {int(entry[0]): str(entry[1]) for entry in classes}
        numbers = enumerate(read_text(path).split(), start=1)
        return {f"ilsvrc2012_val_{image:08d}": by_number[int(number)] for image, number in numbers}
    except (OSError, ValueError, KeyError, IndexError, scipy.io.matlab.MatReadError) as error:
        raise PMHError(
            f"{path} and {meta.name} beside it do not give each image a class ({type(error).__name__}: {error}). "
            "Unpack ILSVRC2012_devkit_t12.tar.gz again."
        ) from error
