"""``pmh predict``."""

import argparse
import sys
import warnings
from pathlib import Path
from typing import Any

from pmh_lightning.cli.configs import built_in_configs
from pmh_lightning.errors import DataWarning, PMHError

#: What a spreadsheet would run as a formula. A lone sign and a signed number are none.
_FORMULA = r"[=@\t\r]|[+-](?![0-9]*\.?[0-9]*(?:[eE][+-]?[0-9]+)?$)"


def run(command: str, arguments: list[str]) -> None:
    if not _is_of_an_export(arguments):
        from pmh_lightning.cli import base  # which takes seconds to import Lightning

        base.run(command, arguments)
        return
    given = _parser().parse_args(arguments)
    from pmh_lightning._storage.files import write_whole
    from pmh_lightning.serving import load_model

    model, out = load_model(given.model), Path(given.out).expanduser()
    if out.is_dir() or out.resolve() == Path(given.data).expanduser().resolve():
        raise PMHError(f"`out`: {out} is {'a folder' if out.is_dir() else 'the data itself'}. Name a new CSV file.")
    if out.suffix.lower() in (".xlsx", ".xls", ".parquet", ".json", ".pt", ".npy", ".npz"):
        raise PMHError(f"`out`: predictions are written as CSV, so name the file {out.with_suffix('.csv')}.")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        table = model.predict(given.data, id=given.id, decimal=given.decimal)
    for warning in caught:
        print(f"pmh: {warning.message}", file=sys.stderr)
    content = _as_csv(table)
    if out.exists() and not given.overwrite and out.read_bytes() != content:
        raise PMHError(f"`out`: {out} exists already. Name another file, or give `--overwrite`.")
    write_whole(out, content)
    print(f"Wrote {len(table):,} rows to {out}")


def _is_of_an_export(arguments: list[str]) -> bool:
    """And not of a task, a config or two folders of images, which run a checkpoint."""
    if not arguments or arguments[0] in ("-h", "--help"):
        return True
    options = {argument.partition("=")[0] for argument in arguments if argument.startswith("-")}
    first = Path(arguments[0]).expanduser()
    if options & {"--ckpt_path", "--config", "-c"}:
        return False
    if "--out" in options or any((first / name).exists() for name in ("model.json", "weights.ckpt", "study.json")):
        return True
    return not options and len(arguments) == 2 and not first.exists() and arguments[0].lower() not in built_in_configs()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "pmh predict",
        description="Writes an exported model's prediction for each row of a table, or for each image in a folder.",
        epilog="To run a task's checkpoint instead: pmh predict TASK_OR_CONFIG --ckpt_path FILE",
    )
    parser.add_argument("model", help="The folder that `pmh export` wrote.")
    parser.add_argument("data", help="The data to predict: a table, a folder of images, or one image.")
    parser.add_argument("--out", default="predictions.csv", help="The CSV file to write.")
    parser.add_argument(
        "--id", help="The column that names each row. By default it is the one that did so in training."
    )
    parser.add_argument(
        "--decimal", choices=[".", ","], help="The decimal mark of the table's numbers, if they leave it in doubt."
    )
    parser.add_argument("--overwrite", action="store_true", help="Replace the CSV file if it exists.")
    return parser


def _as_csv(table: Any) -> bytes:
    def kept_as_text(cells: Any) -> Any:
        if cells.dtype.kind in "iuf":
            return cells
        text = cells.astype("string")
        return text.mask(text.str.match(_FORMULA).fillna(False), "'" + text)

    header = kept_as_text(table.columns.to_series()).tolist()
    table = table.assign(**{name: kept_as_text(table[name]) for name in table.columns[:2]})
    return table.to_csv(index=False, header=header, lineterminator="\n").encode(errors="replace")
