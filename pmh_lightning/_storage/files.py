"""Files that are whole or absent, and that carry the number of their format."""

import errno
import json
import math
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import filelock
import safetensors.torch
from torch import Tensor

from pmh_lightning.errors import PMHError

T = TypeVar("T")

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def write_whole(path: Path, content: bytes) -> None:
    """Write a file that is whole or absent, even if several processes write it at once and any is killed."""
    write_together({path: content})


def write_together(contents: Mapping[Path, bytes]) -> None:
    """No file takes its place until all are written."""
    scratches = {path: path.with_name(f".{uuid.uuid4().hex}.partial") for path in contents}
    try:
        with ExitStack() as cleanup:
            for path, scratch in scratches.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                cleanup.callback(scratch.unlink, missing_ok=True)
                scratch.write_bytes(contents[path])
            for path, scratch in scratches.items():
                scratch.replace(path)
    except OSError as error:
        advice = "Make room, and run it again" if error.errno in _NO_ROOM else "Choose a place where you may write"
        raise PMHError(f"{path} cannot be written ({error.strerror}). {advice}.") from error


def write_tensors(path: Path, tensors: Mapping[str, Tensor], format: int = 1) -> None:
    write_whole(path, safetensors.torch.save({k: x.contiguous() for k, x in tensors.items()}, {"format": str(format)}))


def side_tensors(path: Path) -> dict[str, Tensor]:
    """The tensors of a file that the work can do without. There are none if it is absent or damaged."""
    try:
        return safetensors.torch.load(path.read_bytes()) if path.exists() else {}
    except safetensors.SafetensorError:
        print(f"pmh: {path} is damaged, so what it held is left out.", file=sys.stderr)
        return {}


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system frees the lock when this process ends, however it ends."""
    lock = filelock.FileLock(made(folder) / ".lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise PMHError(
            f"`out`: another command is writing to {folder}. Wait for it, or choose another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_whole(path, json.dumps(_finite(content), indent=2, ensure_ascii=False).encode())


def read_json(
    path: Path,
    newest_format: int,
    what: str,
    build: Callable[[dict[str, Any]], T],
    advice: str = "Choose another folder.",
) -> T:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] <= newest_format:
            return build(content)
    except PMHError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise PMHError(f"{path} is not {what} ({error!r}). {advice}") from error
    raise _too_new(path, content["format"])


def format_of(path: str | Path, metadata: Mapping[str, str], what: str, kind: str, newest: int, advice: str) -> int:
    """The format number of a safetensors file, which must be of this ``kind``."""
    if metadata.get("kind") != kind:
        raise PMHError(f"{path} holds tensors, but no {what}. {advice}")
    found = int(metadata["format"])
    if found > newest:
        raise _too_new(path, found)
    return found


def made(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise PMHError(f"`out`: {folder} cannot be written to ({error.strerror}). Choose another folder.") from error
    return folder


def require_own(folder: Path, marker: str, others: Iterable[str], whose: str) -> None:
    """A command may replace its ``others`` only beside the ``marker``, a JSON file that it writes first."""
    taken = [name for name in others if (folder / name).exists()]
    if (folder / marker).exists():
        read_json(folder / marker, sys.maxsize, f"{whose} result", dict)
    elif taken:
        raise PMHError(f"`out`: {folder} holds {' and '.join(taken)}, which is not {whose}. Choose another folder.")


def _too_new(path: str | Path, found: int) -> PMHError:
    return PMHError(f"{path} has format {found}, which needs a newer pmh-lightning.")


def _finite(value: Any) -> Any:
    """Replace the numbers that are not finite, since JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
