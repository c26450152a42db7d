"""Source files in a folder for each class, as POJ-104 and Project CodeNet ship them."""

from pathlib import Path

from pmh_tasks.common.layout import Layout, find
from pmh_tasks.poj104.identifiers import Syntax

from pmh_lightning.domains.listing import visible_entries
from pmh_lightning.errors import PMHError

#: By class, each program's text and syntax.
Sources = dict[str, list[tuple[str, Syntax]]]

_SYNTAXES: dict[str, Syntax] = {".txt": "cpp", ".c": "cpp", ".cc": "cpp", ".cpp": "cpp", ".py": "python"}
_LAYOUT = Layout(
    "folders of programs",
    "Get POJ-104's programs.tar.gz as CodeXGLUE's Clone-detection-POJ-104 describes, and unpack it.",
    """
    ProgramData/1/*.txt ... ProgramData/104/*.txt
    or a folder for each of your own classes, with .c, .cc, .cpp or .py files
    """,
)


def read_sources(root: Path) -> Sources:
    top = next((path for path in find(root, "ProgramData", "Project_CodeNet_*") if path.is_dir()), root)
    folders = [Path(entry) for entry in visible_entries(top) if entry.is_dir()] if top.is_dir() else []
    sources = {folder.name: _programs(folder) for folder in folders}
    if sum(map(bool, sources.values())) < 2:
        raise _LAYOUT.missing(root)
    empty = [name for name, programs in sources.items() if not programs]
    if empty:
        raise PMHError(f"{top / empty[0]} holds no {', '.join(_SYNTAXES)} file. Each folder is a class: move it away.")
    return sources


def _programs(folder: Path) -> list[tuple[str, Syntax]]:
    paths = [Path(entry) for entry in visible_entries(folder) if entry.is_file()]
    # POJ-104's comments and strings are in no one encoding.
    return [
        (path.read_text(encoding="utf-8-sig", errors="replace"), _SYNTAXES[path.suffix.lower()])
        for path in paths
        if path.suffix.lower() in _SYNTAXES
    ]
