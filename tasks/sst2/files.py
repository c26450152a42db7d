"""SST-2 as GLUE ships it, as Hugging Face's Parquet files, and as CSV."""

import warnings
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from pmh_tasks.common.layout import Layout, find
from pmh_tasks.common.public import PublicData

from pmh_lightning.domains.tables.delimited import read_table, require_values
from pmh_lightning.errors import PMHError

UNLABELLED = -1


class Sentence(NamedTuple):
    """``label`` is 0 for negative and 1 for positive. ``noise`` is the σ and the seed of noise on its embeddings."""

    text: str
    label: int
    noise: tuple[float, int] | None = None


def _named(*splits: str) -> tuple[str, ...]:
    return tuple(split + end for split in splits for end in (".tsv", ".csv", ".parquet", "-00000-of-00001*.parquet"))


_URL = "https://dl.fbaipublicfiles.com/glue/data/SST-2.zip"
_LAYOUT = Layout(
    "SST-2",
    f"Pass `--data.download true`, or get it from {_URL}.",
    """
    SST-2.zip, or its files in any subfolder, as .tsv, .csv or Hugging Face's .parquet:
      train.tsv
      dev.tsv    (or validation.tsv)
      test.tsv   (only for pmh predict)
    """,
)
SST2 = PublicData(
    _LAYOUT,
    "data/sst2",
    files=_named("train"),
    archives=("SST-2.zip",),
    urls={"SST-2.zip": _URL},
    md5s={"SST-2.zip": "9f81648d4199384278b86e315dac217c"},  # as torchtext lists it
)


def read_labelled(root: Path) -> tuple[list[Sentence], list[Sentence]]:
    """The training and the development rows."""
    with SST2.unpacked(SST2.locate(_own_folder(root))) as train:
        return _labelled(train), _labelled(_LAYOUT.require(train.parent, *_named("dev", "validation")))


def read_test(root: Path) -> list[Sentence]:
    """The test rows in the file's order. GLUE withholds their labels."""
    with SST2.unpacked(SST2.locate(_own_folder(root))) as train:
        path = _LAYOUT.require(train.parent, *_named("test"))
        return [Sentence(text, UNLABELLED) for text in _table(path, ["sentence"])["sentence"]]


def _own_folder(root: Path) -> Path:
    """In a copy of all of GLUE, other tasks have files with the same names and columns."""
    return next((path for path in find(root, "sst-2", "sst2") if path.is_dir()), root)


def _labelled(path: Path) -> list[Sentence]:
    table = _table(path, ["sentence", "label"])
    labels = pd.to_numeric(table["label"].replace("", str(UNLABELLED)), errors="coerce")
    require_values(path, table["label"], labels.isin([0, 1, UNLABELLED]), "0 (negative) or 1 (positive)")
    is_labelled = labels != UNLABELLED
    if not is_labelled.any():
        raise PMHError(f"{path} has no labelled rows. SST-2's test file has none, and cannot stand in for this one.")
    if not is_labelled.all():
        count, first = (~is_labelled).sum(), is_labelled.idxmin()
        warnings.warn(f"{path}: {count} rows have no label and are left out; the first is row {first}.", stacklevel=1)
    return list(map(Sentence, table["sentence"][is_labelled], labels[is_labelled].astype(int)))


def _table(path: Path, columns: list[str]) -> pd.DataFrame:
    if path.suffix.lower() != ".parquet":
        table = read_table(path, columns, quoted=False)
        # A spreadsheet that saves GLUE's file again quotes the cells that hold a comma, though not the header.
        inner = table["sentence"].str.extract(r'^"((?:[^"]|"")*)"$')[0].str.replace('""', '"').str.strip()
        table["sentence"] = inner.fillna(table["sentence"])
    else:
        try:
            table = pd.read_parquet(path, columns=columns).astype("string").fillna("")
        except ValueError as error:
            raise PMHError(f"{path} is not a whole Parquet file with the columns {columns}. Get it again.") from error
        table["sentence"] = table["sentence"].str.strip()
        table.index += 1
    require_values(path, table["sentence"], table["sentence"] != "", "some text")
    return table
