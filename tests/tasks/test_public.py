import io
import shutil
import tarfile
import urllib.error
from dataclasses import replace
from pathlib import Path

import pytest
from pmh_tasks.common import public
from pmh_tasks.common.layout import Layout
from pmh_tasks.common.public import PublicData

from pmh_lightning.errors import PMHError

DATA = PublicData(
    Layout("Toy", "Get it somewhere.", "rows.txt"),
    "data/toy",
    files=("rows.txt",),
    archives=("toy.zip", "toy.tar.gz"),
    urls={"toy.zip": "https://example.invalid/toy.zip"},
)


def packed(kind="zip", name="Rows.TXT"):
    Path("source/toy").mkdir(parents=True, exist_ok=True)
    Path("source/toy", name).write_text("rows")
    return Path(shutil.make_archive("packed/toy", kind, "source"))


def content(root):
    with DATA.unpacked(DATA.locate(Path(root))) as file:
        return file.read_text()


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_the_data_is_found_unpacked_or_packed_and_nothing_is_written_beside_it(kind):
    archive = packed(kind)
    assert [content(root) for root in ("source", "source/toy", "packed", archive)] == ["rows"] * 4
    assert [path.name for path in Path("packed").iterdir()] == [archive.name]


def test_only_the_default_folder_is_downloaded_into_unasked_and_only_once(monkeypatch):
    archive, fetched = packed(), []
    monkeypatch.setattr(public, "download_url_to_file", lambda url, path: fetched.append(shutil.copy(archive, path)))
    for root, download in [("data/toy", None), ("data/toy", True), ("chosen", True)]:
        DATA.prepare(Path(root), download)
        assert content(root) == "rows"
    assert len(fetched) == 2
    with pytest.raises(PMHError, match=r"(?s)typo does not exist\. Get it somewhere.*rows\.txt"):
        DATA.prepare(Path("typo"), None)


def test_a_failed_download_says_what_to_give_instead(monkeypatch):
    def offline(url, path):
        raise urllib.error.URLError("no route")

    monkeypatch.setattr(public, "download_url_to_file", offline)
    with pytest.raises(PMHError, match=r"(?s)toy\.zip could not be downloaded.*no route.*rows\.txt"):
        DATA.prepare(Path("data/toy"), None)


def test_a_damaged_or_foreign_archive_is_named():
    archive = packed(name="other.txt")
    with pytest.raises(PMHError, match=r"toy\.zip holds no rows\.txt"):
        content("packed")
    archive.write_bytes(archive.read_bytes()[:50])
    with pytest.raises(PMHError, match=r"toy\.zip is not a whole archive"):
        content("packed")


def test_an_archive_cannot_write_outside_its_folder():
    with tarfile.open("toy.tar.gz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("../rows.txt"), io.BytesIO())
    with pytest.raises(PMHError, match=r"toy\.tar\.gz"):
        content(".")


def test_a_download_with_another_checksum_is_removed(monkeypatch):
    checked = replace(DATA, md5s={"toy.zip": "900150983cd24fb0d6963f7d28e17f72"})  # of "abc", from RFC 1321
    monkeypatch.setattr(public, "download_url_to_file", lambda url, path: Path(path).write_text(served))
    served = "abd"
    with pytest.raises(PMHError, match="not the published 900150983cd"):
        checked.prepare(Path("data/toy"), None)
    assert not any(Path("data/toy").iterdir())
    served = "abc"
    checked.prepare(Path("data/toy"), None)
    assert Path("data/toy/toy.zip").read_text() == "abc"
