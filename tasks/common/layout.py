"""Where a data set's files lie under ``data.root``, and what to say when they do not."""

import fnmatch
import itertools
import re
import textwrap
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pmh_lightning.domains.listing import visible_entries
from pmh_lightning.errors import PMHError

_DEEPEST = 5
_MOST_ENTRIES_SEARCHED = 500
_MOST_ENTRIES_SHOWN = 8


@dataclass(frozen=True)
class Layout:
    """How a data set is shipped.

    Args:
        name: The name of the data set.
        source: A sentence that says where to get it.
        tree: What ``data.root`` should hold, an entry a line.
    """

    name: str
    source: str
    tree: str

    def missing(self, root: Path, what: str | None = None) -> PMHError:
        """The error for a ``root`` that lacks ``what`` or, by default, the whole data set."""
        if root.is_dir():
            names = sorted(path.name for path in root.iterdir())
            held = ", ".join(names[:_MOST_ENTRIES_SHOWN]) + (", ..." if len(names) > _MOST_ENTRIES_SHOWN else "")
            state = f"has no {what or self.name} (it {f'holds {held}' if names else 'is empty'})"
        else:
            state = "is not a folder" if root.exists() else "does not exist"
        tree = textwrap.indent(textwrap.dedent(self.tree).strip("\n").rstrip(), "  ")
        return PMHError(
            f"`data.root`: {root} {state}. {self.source} Pass as `--data.root` a folder that holds:\n{tree}"
        )

    def require(self, root: Path, *patterns: str) -> Path:
        """The first path that ``find`` finds."""
        path = next(find(root, *patterns), None)
        if path is None:
            raise self.missing(root, patterns[0])
        return path


def find(root: Path, *patterns: str) -> Iterator[Path]:
    """The files and folders whose names match a glob in any letter case, the nearest to ``root`` first.

    Repackagings wrap the publisher's tree in folders of their own, so a few levels are searched. The hundreds of
    entries of a folder of images or classes are matched, but not searched in turn.
    """
    matches = re.compile("|".join(map(fnmatch.translate, patterns)), re.IGNORECASE).match
    folders = deque([(root, 1)] if root.is_dir() else [])
    while folders:
        folder, depth = folders.popleft()
        try:
            entries = visible_entries(folder)
        except PermissionError:  # such as a disk's lost+found
            if folder == root:
                raise
            continue
        yield from (Path(entry) for entry in entries if matches(entry.name))
        if depth < _DEEPEST and len(entries) <= _MOST_ENTRIES_SEARCHED:
            folders.extend(zip((Path(entry) for entry in entries if entry.is_dir()), itertools.repeat(depth + 1)))
