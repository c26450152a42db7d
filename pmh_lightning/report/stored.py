"""Results as versioned JSON files."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pmh_lightning.errors import PMHError

T = TypeVar("T")


def write_json(path: Path, content: dict[str, Any]) -> None:
    """A process that is killed meanwhile leaves the previous file whole."""
    unfinished = path.with_name(f"{path.name}.partial")
    unfinished.write_text(json.dumps(_finite(content), indent=2, ensure_ascii=False), encoding="utf-8")
    unfinished.replace(path)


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
    raise PMHError(f"{path} has format {content['format']}, which needs a newer pmh-lightning.")


def made(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PMHError(f"out: {folder} cannot be made ({error.strerror}). Choose another folder.") from error
    return folder


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
