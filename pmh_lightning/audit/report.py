"""An audit's page, and ``audit.json``."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import get_args

from pmh_lightning._storage.files import require_own, write_json
from pmh_lightning.audit.claims import Published
from pmh_lightning.audit.marks import Finding, Mark
from pmh_lightning.report.page import Card, Page, Section
from pmh_lightning.report.tables import Table

#: Format 2 added the marks of a reduced run, and format 3 "not settled" and "not comparable".
_FORMAT = 3


def tally(findings: list[Finding]) -> str:
    counts = Counter(finding.mark for finding in findings)
    return ", ".join(f"{counts[mark]} {mark}" for mark in get_args(Mark) if counts[mark] or "reproduced" in mark)


def table_of(name: str, findings: list[Finding]) -> Table:
    rows = [[f.task, f.measure, f.mark, f.published, f.ours, f.note] for f in findings]
    return Table(name, ["task", "measure", "mark", "published", "ours", "note"], rows, text_columns=6)


def write_audit(findings: list[Finding], published: Published, folder: Path) -> None:
    measured, others = [f for f in findings if f.ours], [f for f in findings if not f.ours]
    rule = (
        "A figure is reproduced if our mean lies within a tolerance of the published ones, and an ordering if each of "
        "its steps holds over seeds. Only a run of the authors' own recipe counts. A reduced run can settle an "
        "ordering, and is marked so. A claim is not comparable if our task differs in a way that bears on it."
    )
    sections = [
        Section("", [Card("The published claims", tally(findings).capitalize(), rule)]),
        Section("Measured", tables=[table_of("measured", measured)] if measured else []),
        Section("Not measured", tables=[table_of("not_measured", others)], is_folded=True),
        Section("Sources", notes=[f"{name}: {source}" for name, source in published.sources.items()]),
    ]
    require_own(folder, "audit.json", ["audit.html"], "an audit's")
    content = {"format": _FORMAT, "sources": published.sources, "findings": [asdict(f) for f in findings]}
    write_json(folder / "audit.json", content)
    Page("Do the published results hold?", sections).write_html(folder / "audit.html")
