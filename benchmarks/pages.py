"""Writes the tables of the manual from the result files in this folder, so that no figure is typed twice.

A table stands between the lines ``<!-- table: NAME -->`` and ``<!-- /table -->``.
"""

import argparse
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import adapter_limits, corruptions, ratios, second_view
from benchmarks.breadth import table as breadth
from benchmarks.finetuning import tables as finetuning
from benchmarks.shifts import tables as shifts
from benchmarks.tasks import records
from pmh_lightning.report.tables import Table

HERE = Path(__file__).parent
PAGES = [HERE.parent / "README.md", *sorted((HERE.parent / "docs").rglob("*.md"))]
_MARKED = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- /table -->)", re.S)


def tables() -> Iterator[tuple[str, Table]]:
    for name in ("speed", "speed_compiled", "speed_defaults"):
        yield from ((f"{name}/{table.name}", table) for table in ratios.tables(_results(name)["models"]))
    yield from ((f"tasks/{table.name}", table) for table in records.tables())
    yield from ((f"shifts/{table.name}", table) for table in shifts.all_of(_results("shifts/results")))
    yield from ((f"finetuning/{table.name}", table) for table in finetuning.all_of(_results("finetuning/results")))
    yield from ((f"adapters/{table.name}", table) for table in adapter_limits.tables(_results("adapter_limits")))
    yield "breadth", breadth.table(_results("breadth/results"))
    yield "corruptions", corruptions.table(_results("corruptions")["reduced"])
    yield "second_view", second_view.table(_results("second_view"))


def filled(text: str, by_name: dict[str, Table]) -> str:
    return _MARKED.sub(lambda found: f"{found[1]}\n{by_name[found[2]].markdown()}\n{found[3]}", text)


def _results(name: str) -> Any:
    return json.loads((HERE / f"{name}.json").read_bytes())


if __name__ == "__main__":
    argparse.ArgumentParser("python -m benchmarks.pages", description=__doc__).parse_args()
    by_name = dict(tables())
    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8"), by_name), encoding="utf-8")
