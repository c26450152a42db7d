"""Files that are whole or absent, and that carry the number of their format."""

import json
import math
import tempfile
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pmh_lightning.errors import PMHError

T = TypeVar("T")


def write_whole(path: Path, content: bytes) -> None:
    """Several processes may write one path at once, and any may be killed."""
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            scratch.write_bytes(content)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise PMHError(f"{path} cannot be written ({error.strerror}). Choose a place where you may write.") from error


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
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise PMHError(f"{path} is not {what} ({error!r}). {advice}") from error
    raise _too_new(path, content["format"])


def format_of(path: str | Path, metadata: Mapping[str, str], what: str, kind: str, newest: int, advice: str) -> int:
    """Of a safetensors file, which must be of this ``kind``."""
    if metadata.get("kind") != kind:
        raise PMHError(f"{path} holds tensors, but no {what}. {advice}")
    if (found := int(metadata["format"])) > newest:
        raise _too_new(path, found)
    return found


def made(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise PMHError(f"out: {folder} cannot be written to ({error.strerror}). Choose another folder.") from error
    return folder


def _too_new(path: str | Path, found: int) -> PMHError:
    return PMHError(f"{path} has format {found}, which needs a newer pmh-lightning.")


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
