import base64
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from pmh_lightning._storage.files import write_whole
from pmh_lightning._storage.sparing import write_sparing
from pmh_lightning.errors import require_choice
from pmh_lightning.report.rendering import rendered, save_figure
from pmh_lightning.report.tables import Table

FigureFormat = Literal["png", "pdf"]
TableFormat = Literal["markdown", "latex"]


@dataclass(frozen=True)
class Card:
    label: str
    headline: str
    text: str
    tone: Literal["good", "bad", "neutral"] = "neutral"


@dataclass(frozen=True)
class Plot:
    """``name`` is that of its file, and ``description`` is for those who cannot see it."""

    name: str
    description: str
    figure: Figure
    is_wide: bool = False


@dataclass(frozen=True)
class Section:
    """Its parts are shown in the order in which they stand here."""

    title: str
    cards: Sequence[Card] = ()
    text: Sequence[str] = ()
    tables: Sequence[Table] = ()
    plots: Sequence[Plot] = ()
    notes: Sequence[str] = ()
    is_folded: bool = False


@dataclass(frozen=True)
class Page:
    title: str
    sections: Sequence[Section]
    settings: Mapping[str, Any] = field(default_factory=dict)
    #: The first cell of the rows that stand out in its tables.
    highlighted: str | None = None

    def write_html(self, path: Path) -> None:
        """One file that needs no network."""
        environment = Environment(
            loader=PackageLoader("pmh_lightning", "report"), autoescape=True, undefined=StrictUndefined
        )
        settings = yaml.safe_dump(dict(self.settings), sort_keys=False, allow_unicode=True) if self.settings else ""
        html = environment.get_template("page.html.jinja").render(page=self, settings=settings, embedded=_embedded)
        write_whole(path, html.encode(errors="replace"))

    def export(self, folder: Path, figures: FigureFormat | None, tables: TableFormat | None) -> list[Path]:
        """Write each figure into ``folder/figures`` and each table into ``folder/tables``."""
        for argument, given, valid in (("figures", figures, FigureFormat), ("tables", tables, TableFormat)):
            if given is not None:
                require_choice(argument, given, get_args(valid))
        return list(self._exported(folder, figures, tables))

    def _exported(self, folder: Path, figures: FigureFormat | None, tables: TableFormat | None) -> Iterator[Path]:
        for section in self.sections:
            for plot in section.plots if figures else ():
                path = _file(folder / "figures", plot.name, f"{figures}")
                save_figure(plot.figure, path, dpi=300)
                yield path
            for table in section.tables if tables else ():
                path = _file(folder / "tables", table.name, "md" if tables == "markdown" else "tex")
                write_sparing(path, (table.markdown() if tables == "markdown" else table.latex()).encode())
                yield path


def _file(folder: Path, name: str, suffix: str) -> Path:
    """A name may hold that of a user's shift."""
    return folder / f"{''.join(c if c.isalnum() else '_' for c in name)}.{suffix}"


def _embedded(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(rendered(figure, "svg")).decode()
