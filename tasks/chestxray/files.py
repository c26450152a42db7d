"""ChestX-ray14's table of findings, its official split and its folders of images."""

import re
from pathlib import Path

import pandas as pd
from lightning.pytorch.utilities import rank_zero_warn
from pmh_tasks.common import archives
from pmh_tasks.common.layout import Layout, find
from pmh_tasks.common.subsets import held_out
from pmh_tasks.vision.images import image_names

from pmh_lightning.domains.tables.delimited import read_table, read_text, require_values
from pmh_lightning.errors import PMHError

FINDINGS = (
    "atelectasis",
    "cardiomegaly",
    "effusion",
    "infiltration",
    "mass",
    "nodule",
    "pneumonia",
    "pneumothorax",
    "consolidation",
    "edema",
    "emphysema",
    "fibrosis",
    "pleural_thickening",
    "hernia",
)
LAYOUT = Layout(
    "ChestX-ray14",
    "Get it from https://nihcc.app.box.com/v/ChestXray-NIHCC, or as nih-chest-xrays/data from Kaggle.",
    """
    Data_Entry_2017_v2020.csv  (or Data_Entry_2017.csv)
    train_val_list.txt
    test_list.txt
    images/                    (or images_001/images/ and so on, or the archives images_001.tar.gz and so on)
      00000001_000.png
    """,
)
_NO_FINDING = "no_finding"
_TEST_SHARE = 0.2


def unpack(root: Path) -> None:
    """Unless the images are there already, wherever the user put them."""
    packed = [path for path in find(root, "images*.tar.gz", "images*.zip") if not archives.folder_for(path).exists()]
    if packed and not set(read_findings(_table(root)).index) <= _image_paths(root).keys():
        for archive in packed:
            archives.unpack(archive)


def read_index(root: Path, partial: bool, split: bool) -> pd.DataFrame:
    """A row for each image, with its ``path``, its ``patient``, each finding and, if ``split``, ``is_test``."""
    table = _table(root)
    index = read_findings(table)
    if split:
        index = _split(root, index, partial)
    index["path"] = index.index.map(_image_paths(root).get)
    is_absent = index["path"].isna()
    if is_absent.all():
        raise LAYOUT.missing(root, f"images of those in {table.name}")
    if is_absent.any() and not partial:
        raise PMHError(
            f"`data.root`: {root} lacks {is_absent.sum():,} of the {len(index):,} images in {table.name}, such as "
            f"{is_absent.idxmax()}.png. Add the other archives, or pass `--data.partial true` to use the rest."
        )
    return index[~is_absent]


def read_findings(path: Path) -> pd.DataFrame:
    """Indexed and sorted by the image's name, so that the order of the file's rows does not matter."""
    table = read_table(path, ["Image Index", "Finding Labels", "Patient ID"])
    if table.empty:
        raise PMHError(f"{path} has a header and no rows. Download it again.")
    names, labels, patients = (table[column] for column in table)
    require_values(path, names, names != "", "an image's name")
    require_values(path, patients, patients.str.fullmatch(r"\d{1,15}([.,]0{1,2})?"), "a whole number")
    parsed = {
        text: {re.sub(r"[\s-]+", "_", s.strip().lower()) for s in re.split("[|,;]", text)} for text in set(labels)
    }
    is_known = labels.map(lambda text: parsed[text] == {_NO_FINDING} or parsed[text] <= set(FINDINGS))
    require_values(path, labels, is_known, f"'No Finding', or some of {'|'.join(FINDINGS)}")
    index = pd.DataFrame(
        {"name": names.map(_stem), "patient": patients.str.replace(r"[.,].*", "", regex=True).astype(int)}
        | {finding: labels.isin([text for text in parsed if finding in parsed[text]]) for finding in FINDINGS}
    ).drop_duplicates()
    require_values(path, names, ~index["name"].duplicated(), "on one row only, or on rows that agree")
    return index.set_index("name").sort_index()


def _table(root: Path) -> Path:
    if not root.is_dir():
        raise LAYOUT.missing(root)
    return LAYOUT.require(root, "Data_Entry_2017*.csv", "Data_Entry_2017*.tsv", "sample_labels.csv")


def _split(root: Path, index: pd.DataFrame, partial: bool) -> pd.DataFrame:
    test_list, train_list = (next(find(root, f"{part}_list*.txt"), None) for part in ("test", "train_val"))
    if test_list is None:
        rank_zero_warn(f"{root} has no test_list.txt, so a fifth of the patients stand in for the official test set.")
        return index.assign(is_test=held_out(index["patient"], _TEST_SHARE, "test"))
    index = index.assign(is_test=_is_listed(index, test_list, partial))
    if train_list is not None:
        index = index[index["is_test"] | _is_listed(index, train_list, partial)]
    sides = index.groupby("patient")["is_test"].nunique()
    if (sides > 1).any():
        raise PMHError(
            f"{test_list} lists some images of patient {sides.idxmax()} and leaves others for training, which would "
            "flatter the score. List all or none of each patient's images, as the official file does."
        )
    return index


def _is_listed(index: pd.DataFrame, path: Path, partial: bool) -> pd.Series:
    listed = set(re.findall(r"\d{8}_\d{3}", read_text(path)))
    is_listed = index.index.isin(listed)
    if not is_listed.any():
        raise PMHError(f"{path} names none of the images in the table. It needs one name a line, as the official file.")
    absent = listed - set(index.index)
    if absent and not partial:  # old spreadsheets cut a table at 65,536 rows
        raise PMHError(
            f"The table of findings has no row for {len(absent):,} of the images in {path}, such as "
            f"{min(absent)}.png. Download the table again, or pass `--data.partial true` to use the rest."
        )
    return is_listed


def _image_paths(root: Path) -> dict[str, str]:
    folders = [root, *(path for path in find(root, "images*") if path.is_dir())]
    return {_stem(name): f"{folder}/{name}" for folder in reversed(folders) for name in image_names(folder)}


def _stem(name: str) -> str:
    """Smaller copies of the data set keep the names, but not always the format."""
    return name.lower().rpartition(".")[0] or name.lower()
