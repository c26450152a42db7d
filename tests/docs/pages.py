"""The manual's pages, and their fenced blocks."""

import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


class Block(NamedTuple):
    language: str
    file: str | None  # from title="...": the reader saves the block under this name
    text: str
    line: int


def blocks_of(page):
    """An indented block, like a fence without a language, has the language ""."""
    return [
        Block(token.info.partition(" ")[0], _title(token.info), token.content, token.map[0] + 1)
        for token in MarkdownIt().parse(page.read_text(encoding="utf-8"))
        if token.type in ("fence", "code_block")
    ]


def _title(info):
    return next(iter(re.findall(r'title="(.+?)"', info)), None)
