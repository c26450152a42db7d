"""Turns ImageNet's archives and Parquet shards into folders of images, which can be read in a shuffled order."""

import json
import tarfile
from collections.abc import Collection
from pathlib import Path, PurePosixPath

import pyarrow
import pyarrow.parquet
from pmh_tasks.common import archives
from pmh_tasks.common.layout import find
from pmh_tasks.imagenet import files, labels

from pmh_lightning.errors import PMHError

_SUFFIXES = (".tar", ".tar.gz", ".zip", ".parquet")
_ROWS_AT_ONCE = 64


def unpack(root: Path, split: str, only: Collection[str] = ()) -> None:
    """Of archives that hold a training class each, just those of the classes in ``only`` are unpacked."""
    for archive in _archives(root, split):
        if archive.name.lower() == "ilsvrc2012_img_train.tar":
            _unpack_classes(archive, only)
        elif archive.suffix.lower() == ".parquet":
            _unpack_shard(archive)
        else:
            archives.unpack(archive)
    for folder in files.folders(root, split):
        for archive in sorted(folder.glob("n*.tar")):
            if archive.stem in only:
                archives.unpack(archive)


def _archives(root: Path, split: str) -> list[Path]:
    """None if the split was unpacked by hand under another name. If we began it, the rest is still to do."""
    patterns = [name + suffix for name in files.NAMES[split] for suffix in _SUFFIXES]
    folders = files.folders(root, split)
    if folders:
        beside = (folder.with_name(folder.name + suffix) for folder in folders for suffix in _SUFFIXES)
        nearest = next((path for path in beside if path.is_file()), None)
    else:
        nearest = next(find(root, *patterns), None)
    return [] if nearest is None else files.series(nearest, patterns)


def _unpack_classes(archive: Path, only: Collection[str]) -> None:
    """Straight from the outer archive, so that the inner ones never take room."""
    target = archives.folder_for(archive)
    wanted = {synset for synset in only if not (target / synset).exists()}
    if not wanted:
        return
    try:
        with tarfile.open(archive) as outer:
            for member in outer:
                synset = PurePosixPath(member.name).stem
                if synset in wanted and member.isfile():
                    with (
                        archives.unpacking(archive, target / synset) as folder,
                        tarfile.open(fileobj=outer.extractfile(member)) as inner,
                    ):
                        inner.extractall(folder, filter="data")
    except tarfile.TarError as error:
        raise archives.damaged(archive, error) from error


def _unpack_shard(path: Path) -> None:
    """Hugging Face's rows hold an image's bytes, and its class as an index of the sorted synsets."""
    target = archives.folder_for(path)
    if target.exists():
        return
    synsets = dict(enumerate(labels.synsets()))
    with archives.unpacking(path, target) as folder:
        try:
            shard = pyarrow.parquet.ParquetFile(path)
            _require_all_classes(path, shard)
            batches = shard.iter_batches(_ROWS_AT_ONCE, columns=["image", "label"])
            for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                (folder / f"{number:07d}_{synsets[row['label']]}.JPEG").write_bytes(row["image"]["bytes"])
        except pyarrow.ArrowInvalid as error:
            raise archives.damaged(path, error) from error
        except (KeyError, TypeError) as error:
            raise PMHError(
                f"{path} needs the columns image, with each file's bytes, and label, from 0 to 999, as "
                f"ILSVRC/imagenet-1k has them ({type(error).__name__}: {error})."
            ) from error


def _require_all_classes(path: Path, shard: pyarrow.parquet.ParquetFile) -> None:
    """A subset numbers its own classes from 0, and would be mislabelled without a sign."""
    description = json.loads((shard.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    names = description.get("info", {}).get("features", {}).get("label", {}).get("names")
    if names is not None and len(names) < len(labels.synsets()):
        raise PMHError(
            f"{path} numbers {len(names)} classes, so its labels are not ImageNet's 1,000. Use ILSVRC/imagenet-1k, "
            "and choose a subset with `--data.classes`."
        )
