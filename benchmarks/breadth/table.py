from typing import Any

from pmh_lightning.report.tables import Table


def table(results: dict[str, Any]) -> Table:
    precisions = list(next(iter(results.values()))["outcomes"])
    rows = [
        [row["library"], name, *(row[part].removeprefix("the ") for part in ("place", "features"))]
        + [row["outcomes"][precision].partition(":")[0] for precision in precisions]
        for name, row in results.items()
    ]
    return Table("breadth", ["library", "architecture", "δ is added to", "φ", *precisions], rows, text_columns=7)
