"""A table of text, in each form that it is written in. Whatever a cell holds stays text."""

import re
from dataclasses import dataclass

from rich import box
from rich.table import Table as RichTable
from rich.text import Text

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "*": "{*}"},
    **{character: f"${character}$" for character in "<>|"},
    **{"±": r"$\pm$", "−": "$-$", "–": "--", "×": r"$\times$", "∞": r"$\infty$", "σ": r"$\sigma$", "φ": r"$\phi$"},
}


@dataclass(frozen=True)
class Table:
    """``name`` is that of its file. The first ``text_columns`` are set left, and the others are numbers."""

    name: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1

    def markdown(self) -> str:
        def line(cells: list[str]) -> str:
            return "| " + " | ".join(re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", _one_line(cell)) for cell in cells) + " |"

        rule = "|" + "|".join(self._by_column("---", "---:")) + "|"
        return "\n".join([line(self.header), rule, *map(line, self.rows), ""])

    def latex(self) -> str:
        """It needs the package booktabs."""

        def line(cells: list[str]) -> str:
            return " & ".join(_one_line(cell).translate(str.maketrans(_LATEX)) for cell in cells) + r" \\"

        head = [
            rf"\begin{{tabular}}{{{''.join(self._by_column('l', 'r'))}}}",
            r"\toprule",
            line(self.header),
            r"\midrule",
        ]
        return "\n".join([*head, *map(line, self.rows), r"\bottomrule", r"\end{tabular}", ""])

    def for_terminal(self, caption: str | None = None) -> RichTable:
        table = RichTable(box=box.SIMPLE_HEAD, caption=caption, collapse_padding=True, pad_edge=False)
        for index, name in enumerate(self.header):
            table.add_column(Text(name), justify="left" if index < self.text_columns else "right", overflow="fold")
        for row in self.rows:
            table.add_row(*map(Text, row))
        return table

    def _by_column(self, text: str, number: str) -> list[str]:
        return [text if index < self.text_columns else number for index in range(len(self.header))]


def number(value: float | None, sign: str = "") -> str:
    if value is None:
        return "–"
    return format(value, sign + (".1e" if 0 < abs(value) < 1e-3 else ".3f")).replace("-", "−")


def _one_line(cell: str) -> str:
    return " ".join(cell.split())
