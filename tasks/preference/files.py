"""Preference pairs as UltraFeedback Binarized ships them, and in the same columns as JSON Lines or CSV."""

import json
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pmh_tasks.common.layout import Layout, find
from pmh_tasks.common.public import PublicData
from pmh_tasks.preference.pairs import Message, Pair
from pmh_tasks.preference.styles import STYLES
from pyarrow import parquet

from pmh_lightning.domains.tables.delimited import read_table, read_text
from pmh_lightning.errors import PMHError

_SIDES = ("chosen", "rejected")
_REWRITES = [f"{side}_{style}" for style in STYLES for side in _SIDES]


def _named(split: str) -> tuple[str, ...]:
    """UltraFeedback's folder also has splits for other uses, such as ``train_sft``."""
    own = (f"{split}.{suffix}" for suffix in ("jsonl", "parquet", "csv", "tsv"))
    return f"{split}_prefs*.parquet", f"{split}-*-of-*.parquet", *own


_HUB = "https://huggingface.co/datasets/HuggingFaceH4/ultrafeedback_binarized"
_LAYOUT = Layout(
    "preference pairs",
    f"Pass `--data.download true`, or get UltraFeedback Binarized from {_HUB}.",
    """
    in any subfolder, with the columns prompt, chosen and rejected:
      train_prefs-00000-of-00001.parquet  (or train.jsonl, train.parquet, train.csv)
      test_prefs-00000-of-00001.parquet   (or test.jsonl, and so on)
    """,
)
_FILES = [f"{split}_prefs-00000-of-00001.parquet" for split in ("test", "train")]
ULTRAFEEDBACK = PublicData(
    _LAYOUT,
    "data/ultrafeedback",
    files=_named("train"),
    archives=(),
    urls={name: f"{_HUB}/resolve/main/data/{name}" for name in _FILES},
)


def read_pairs(root: Path, split: str) -> list[Pair]:
    """All shards of ``"train"`` or ``"test"``."""
    folder = ULTRAFEEDBACK.locate(root).parent
    found = ([path for path in find(folder, name) if path.parent == folder] for name in _named(split))
    paths = next(filter(None, found), None)
    if paths is None:
        raise _LAYOUT.missing(folder, f"file of {split} pairs")
    return [pair for path in paths for pair in _pairs(path)]


def _pairs(path: Path) -> list[Pair]:
    pairs = {}
    for number, row in _rows(path):
        try:
            pairs[number] = pair_of(row)
        except PMHError as error:
            raise PMHError(f"{path}, row {number}: {error}") from None
    kept = [pair for pair in pairs.values() if pair.chosen != pair.rejected]
    if not any(pair.chosen and pair.rejected for pair in kept):
        raise PMHError(f"{path} has no row with two different answers. Give a prompt, a chosen and a rejected one.")
    ties = [number for number, pair in pairs.items() if pair.chosen == pair.rejected]
    if ties:
        problem = f"{len(ties)} rows have the same answer twice and are left out; the first is row {ties[0]}"
        warnings.warn(f"{path}: {problem}.", stacklevel=1)
    return kept


def _rows(path: Path) -> Iterator[tuple[int, Any]]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        try:
            yield from enumerate(parquet.read_table(path).to_pylist(), start=1)
        except ValueError as error:
            raise PMHError(f"{path} is not a whole Parquet file. Get it again.") from error
    elif suffix == ".jsonl":
        for number, line in enumerate(read_text(path).split("\n"), start=1):
            try:
                yield from [(number, json.loads(line))] if line.strip() else []
            except json.JSONDecodeError as error:
                raise PMHError(f"{path}, row {number}: it is not JSON ({error.msg}). Give a pair a line.") from error
    else:
        yield from read_table(path, ["prompt", *_SIDES], _REWRITES).to_dict("index").items()


def pair_of(given: Any) -> Pair:
    row = {name.strip().lower(): value for name, value in given.items()} if isinstance(given, Mapping) else {}
    chosen, rejected = (_messages(row, side, "assistant") for side in _SIDES)
    if chosen[:-1] != rejected[:-1] or {chosen[-1].role, rejected[-1].role} != {"assistant"}:
        raise PMHError("`chosen` and `rejected` must be one conversation, and differ in the assistant's last message.")
    prompt = chosen[:-1] or _messages(row, "prompt", "user")
    if not any(message.content for message in prompt):
        raise PMHError("the prompt is empty. Give one, or remove the row.")
    rewrites = {name: _messages(row, name, "assistant")[-1].content for name in _REWRITES if row.get(name)}
    return Pair(prompt, chosen[-1].content, rejected[-1].content, rewrites)


def _messages(row: Mapping[str, Any], column: str, role: str) -> tuple[Message, ...]:
    value = row.get(column)
    try:
        listed = [{"role": role, "content": value}] if isinstance(value, str) else value or []
        messages = tuple(Message(message["role"], message["content"].strip()) for message in listed)
        if messages:
            return messages
    except (TypeError, KeyError, AttributeError):
        pass
    found = "missing" if value is None else f"{value!r:.60}"
    raise PMHError(f"{column} is {found}, but it must be text, or a list of messages with a role and a content.")
