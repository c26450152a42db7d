"""A figure as a file, with its names legible in any script."""

import io
import sys
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

from pmh_lightning._storage.sparing import write_sparing


def rendered(figure: Figure, kind: str, **options: Any) -> bytes:
    """In an SVG, text stays text, for which a browser finds a font."""
    if kind == "svg":
        options["metadata"] = {"Date": None}
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        file = io.BytesIO()
        figure.savefig(file, format=kind, **options)
    return file.getvalue()


def save_figure(figure: Figure, path: Path, dpi: int) -> None:
    kind = path.suffix[1:].lower() or "png"
    if kind != "svg" and (lacking := _lend_fonts(figure)):
        print(
            f"pmh: no installed font has {lacking[:12]!r}, so {path} shows boxes. Install one, such as Noto Sans CJK, "
            f"and remove {matplotlib.get_cachedir()}. The figures in report.html need none.",
            file=sys.stderr,
        )
    write_sparing(path, rendered(figure, kind, dpi=dpi))


def _lend_fonts(figure: Figure) -> str:
    """Gives each text the further fonts that its characters need, and returns those that no font has."""
    lacking = ""
    for text in figure.findobj(Text):
        usual = font_manager.get_font(font_manager.findfont(text.get_fontproperties()))
        rare = [c for c in text.get_text() if c.isprintable() and not usual.get_char_index(ord(c))]
        families = dict.fromkeys(filter(None, map(_family_with, rare)))
        text.set_fontfamily([*text.get_fontfamily(), *families])
        lacking += "".join(c for c in rare if _family_with(c) is None)
    return "".join(dict.fromkeys(lacking))


@cache
def _family_with(character: str) -> str | None:
    """Matplotlib's font of last resort has a box for every character."""
    fonts = (font for font in font_manager.fontManager.ttflist if not font.name.startswith("Last Resort"))
    return next((f.name for f in fonts if font_manager.get_font(f.fname).get_char_index(ord(character))), None)
