"""What a folder holds, as its owner sees it."""

import os
from collections.abc import Iterator
from pathlib import Path

__all__ = ["visible_entries"]


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    """List a folder without hidden files, or the shadow copies that macOS adds to archives.

    Args:
        folder: The folder to look into.

    Returns:
        Its files and folders, in the order of their names.

    Example:
        >>> names = [entry.name for entry in visible_entries(Path(__file__).parent)]
        >>> "listing.py" in names
        True
    """
    with os.scandir(folder) as entries:
        return sorted((e for e in entries if not e.name.startswith((".", "__MACOSX"))), key=lambda entry: entry.name)


def files_in(folder: Path) -> Iterator[Path]:
    """The files in a folder, at any depth."""
    for entry in visible_entries(folder):
        yield from files_in(Path(entry)) if entry.is_dir() else [Path(entry)]
