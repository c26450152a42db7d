"""Figures and tables that a command writes among a user's own files."""

import hashlib
import itertools
import json
import sys
from contextlib import suppress
from pathlib import Path

from pmh_lightning._storage.files import write_json, write_whole

_RECORD = ".pmh-written.json"
_FORMAT = 1


def write_sparing(path: Path, content: bytes) -> None:
    """Replaces a file only if it is as an earlier command left it. Any other is renamed, and the user is told."""
    digests: dict[str, str] = {}
    with suppress(OSError, ValueError, KeyError, TypeError):  # without the record, every file is spared
        digests |= json.loads(path.with_name(_RECORD).read_bytes())["sha256"]
    if path.is_file() and _digest(path.read_bytes()) not in (digests.get(path.name), _digest(content)):
        names = (path.with_stem(f"{path.stem}.old{number}") for number in itertools.count(1))
        kept = next(name for name in names if not name.exists())
        path.rename(kept)
        print(f"pmh: {path} was there already, and is kept as {kept.name}.", file=sys.stderr)
    write_whole(path, content)
    write_json(path.with_name(_RECORD), {"format": _FORMAT, "sha256": digests | {path.name: _digest(content)}})


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
