"""Zip and tar files."""

import re
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning.pytorch.utilities import rank_zero_info

from pmh_lightning.errors import PMHError

_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError)


def folder_for(archive: Path) -> Path:
    return archive.with_name(re.sub(r"(?i)(\.tar)?\.\w+$", "", archive.name))


def unpack(archive: Path) -> None:
    """Once, into a folder of its name beside it."""
    if folder_for(archive).exists():
        return
    with unpacking(archive, folder_for(archive)) as folder:
        extract(archive, folder)


def extract(archive: Path, folder: Path) -> None:
    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                zipped.extractall(folder)
        else:
            with tarfile.open(archive) as tarred:
                tarred.extractall(folder, filter="data")
    except _DAMAGE as error:
        raise damaged(archive, error) from error


@contextmanager
def unpacking(archive: Path, target: Path) -> Iterator[Path]:
    """A folder to fill, which becomes ``target`` only when whole, so that half of it is never taken for all."""
    rank_zero_info(f"Unpacking {archive} into {target}")
    try:
        target.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=target.parent) as scratch:
            folder = Path(scratch, target.name)
            folder.mkdir()
            yield folder
            if not target.exists():  # another machine may share the disk
                folder.rename(target)
    except _DAMAGE as error:
        raise damaged(archive, error) from error
    except OSError as error:
        raise PMHError(
            f"{archive} could not be unpacked into {target} ({error}). Unpack it where there is room and you may "
            "write, and give that folder as `--data.root`."
        ) from error


def damaged(archive: Path, error: Exception) -> PMHError:
    reason = str(error).partition("\n")[0].rstrip(":")
    return PMHError(f"{archive} is not a whole archive ({reason}). Delete it, and download it again.")
