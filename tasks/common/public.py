"""Data sets that anyone may download."""

import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.client import HTTPException
from pathlib import Path

from pmh_tasks.common.archives import extract
from pmh_tasks.common.layout import Layout, find
from torch.hub import download_url_to_file

from pmh_lightning.errors import PMHError


@dataclass(frozen=True)
class PublicData:
    """Finds a data set under ``data.root``, unpacked or in its archive, or fetches it.

    Args:
        layout: What is said when it is not there.
        default_root: The only folder that is downloaded into unasked.
        files: Globs for the file by which each layout is known, the preferred one first.
        archives: Globs for the archives that hold such a file.
        urls: What to download, by file name. The archive is last, so that finding it means that all arrived.
        md5s: The checksums that are published for those files, by name.
    """

    layout: Layout
    default_root: str
    files: tuple[str, ...]
    archives: tuple[str, ...]
    urls: Mapping[str, str]
    md5s: Mapping[str, str] = field(default_factory=dict)

    def prepare(self, root: Path, download: bool | None) -> None:
        if self._find(root) is not None:
            return
        if not may_download(root, self.default_root, download):
            raise self.layout.missing(root)
        root.mkdir(parents=True, exist_ok=True)
        for name, url in self.urls.items():
            try:
                download_url_to_file(url, str(root / name))
            except (OSError, HTTPException) as error:
                raise PMHError(f"{url} could not be downloaded ({error}). {self.layout.missing(root)}") from error
            if name in self.md5s and (found := _md5(root / name)) != self.md5s[name]:
                (root / name).unlink()
                raise PMHError(
                    f"{url} gave a file with the checksum {found}, and not the published {self.md5s[name]}, so it was "
                    f"removed. Try again. {self.layout.missing(root)}"
                )

    def locate(self, root: Path) -> Path:
        """One of ``files`` or of ``archives``."""
        path = self._find(root)
        if path is None:
            raise self.layout.missing(root)
        return path

    @contextmanager
    def unpacked(self, path: Path) -> Iterator[Path]:
        """One of ``files``, given what ``locate`` found. An archive's own folder may be read-only."""
        if not _is_archive(path):
            yield path
            return
        with tempfile.TemporaryDirectory() as folder:
            extract(path, Path(folder))
            file = _first(Path(folder), self.files)
            if file is None:
                raise PMHError(f"{path} holds no {self.files[0]}. {self.layout.source}")
            yield file

    def _find(self, root: Path) -> Path | None:
        return root if root.is_file() and _is_archive(root) else _first(root, self.files + self.archives)


def may_download(root: Path, default_root: str, download: bool | None) -> bool:
    """Unasked, only into the default folder, so that a mistyped path is reported."""
    return root == Path(default_root) if download is None else download


def beside(file: Path, name: str, layout: Layout) -> Path:
    """The file called ``name``, in any letter case, in the folder of ``file``."""
    path = next((path for path in file.parent.iterdir() if path.name.lower() == name.lower()), None)
    if path is None:
        raise layout.missing(file.parent, name)
    return path


def _first(root: Path, patterns: tuple[str, ...]) -> Path | None:
    return next((path for pattern in patterns for path in find(root, pattern) if path.is_file()), None)


def _is_archive(path: Path) -> bool:
    return path.name.lower().endswith((".zip", ".tar.gz", ".tar.bz2"))


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
