"""The CSV file of ``pmh predict``, whatever kind of export it is from."""

import csv
import io
import re
from pathlib import Path

from pmh_lightning.cli.parser import Parser
from pmh_lightning.errors import PMHError

#: What a spreadsheet would run as a formula. A lone sign and a signed number are none.
_FORMULA = re.compile(r"[=@\t\r]|[+-](?![0-9]*\.?[0-9]*(?:[eE][+-]?[0-9]+)?$)")


def add_output_options(parser: Parser) -> None:
    parser.add_argument("--out", help="The CSV file to write. For an export it is predictions.csv by default.")
    parser.add_argument("--overwrite", action="store_true", help="Replace that file if it exists.")


def csv_path(given: str | None, data: str | None) -> Path:
    out = Path(given or "predictions.csv").expanduser()
    if out.is_dir() or (data is not None and out.resolve() == Path(data).expanduser().resolve()):
        raise PMHError(f"`out`: {out} is {'a folder' if out.is_dir() else 'the data itself'}. Name a new CSV file.")
    if out.suffix.lower() in (".xlsx", ".xls", ".parquet", ".json", ".pt", ".npy", ".npz"):
        raise PMHError(f"`out`: predictions are written as CSV, so name the file {out.with_suffix('.csv')}.")
    return out


def write_csv(out: Path, columns: dict[str, list[str]], *, overwrite: bool) -> None:
    from pmh_lightning._storage.files import write_whole  # which imports torch, and the help must not

    text, rows = io.StringIO(), list(zip(*columns.values(), strict=True))
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([f"'{cell}" if _FORMULA.match(cell) else cell for cell in row] for row in [tuple(columns), *rows])
    content = text.getvalue().encode(errors="replace")
    if out.exists() and not overwrite and out.read_bytes() != content:
        raise PMHError(f"`out`: {out} exists already. Name another file, or give `--overwrite`.")
    write_whole(out, content)
    print(f"Wrote {len(rows):,} rows to {out}")
