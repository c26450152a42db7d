"""The sentence pairs of PAWS (Zhang et al., 2019)."""

import csv
from pathlib import Path

Pairs = list[tuple[str, str]]


def read(path: Path) -> tuple[Pairs, Pairs]:
    """The paraphrases in one of its files, and the pairs that only look alike."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    same, other = ([(row["sentence1"], row["sentence2"]) for row in rows if row["label"] == label] for label in "10")
    return same, other
