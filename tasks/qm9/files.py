"""QM9 as its makers' XYZ files, as MoleculeNet's SD file and table, as PyG's tensors, and as Hugging Face's Parquet."""

import math
import pickle
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from pmh_tasks.common.layout import Layout, find
from pmh_tasks.common.public import PublicData, beside
from pmh_tasks.qm9.molecules import ELEMENTS, FREE_ATOMS, SCALE, UNITS, Molecule, Molecules
from torch_geometric import datasets
from torch_geometric.datasets.qm9 import HAR2EV

from pmh_lightning.domains.tables.delimited import read_table, read_text, require_values
from pmh_lightning.errors import PMHError

#: What a message calls a molecule, and a function that parses it.
Record = tuple[str, Callable[[], Molecule]]

_UNCHARACTERIZED = "uncharacterized.txt"
_MOST_NAMED = 5
_LAYOUT = Layout(
    "QM9",
    "Pass `--data.download true`, or get it from https://doi.org/10.6084/m9.figshare.c.978904.",
    f"""
    {_UNCHARACTERIZED} and, in any subfolder, one of:
      dsgdb9nsd_000001.xyz, ...    (or dsgdb9nsd.xyz.tar.bz2)
      gdb9.sdf and gdb9.sdf.csv    (or qm9.zip, or gdb9.tar.gz)
    or PyG's qm9_v3.pt
    or Hugging Face's train-00000-of-00001.parquet
    """,
)
QM9 = PublicData(
    _LAYOUT,
    "data/qm9",
    files=("gdb9.sdf", "dsgdb9nsd_*.xyz", "qm9_v3.pt", "train-00000-of-00001*.parquet"),
    archives=("qm9.zip", "gdb9.tar.gz", "qm9_v3.zip", "dsgdb9nsd.xyz.tar.bz2"),
    urls={_UNCHARACTERIZED: datasets.QM9.raw_url2, "qm9.zip": datasets.QM9.raw_url},
)


def read(root: Path) -> Molecules:
    """Without the molecules that the makers list as uncharacterised and, with a warning, those that do not parse."""
    source = QM9.locate(root)
    with QM9.unpacked(source) as file:
        suffix = file.suffix.lower()
        records = {".sdf": _sdf_records, ".xyz": _xyz_records, ".pt": _pyg_records, ".parquet": _parquet_records}[
            suffix
        ]
        # PyG has left them out already, and Hugging Face's copy does not number its molecules.
        excluded = _uncharacterized(root) if suffix in (".sdf", ".xyz") else set()
        return Molecules(molecule for molecule in _parsed(source, records(file)) if molecule.number not in excluded)


def _parsed(source: Path, records: Iterator[Record]) -> Iterator[Molecule]:
    failed, count = [], 0
    for name, parse in records:
        count += 1
        try:
            molecule = parse()
            _check(molecule)
        except (ValueError, KeyError, IndexError, TypeError):
            failed.append(name)
        else:
            yield molecule
    named = ", ".join(failed[:_MOST_NAMED]) + (", ..." if len(failed) > _MOST_NAMED else "")
    if len(failed) == count:
        raise PMHError(f"{source} holds no molecule that parses as QM9's do. Download QM9 again.")
    if failed:
        warnings.warn(
            f"QM9: {len(failed)} of {count} molecules do not parse or lack a part, and are left out: {named}. "
            "If they are many, download it again.",
            stacklevel=1,
        )


def _check(molecule: Molecule) -> None:
    is_whole = len(molecule.coordinates) == 3 * len(molecule.atoms) > 0 and len(molecule.properties) == len(UNITS)
    if not is_whole or not math.isfinite(sum(molecule.coordinates) + sum(molecule.properties)):
        raise ValueError


def _uncharacterized(root: Path) -> set[int]:
    path = next(find(root if root.is_dir() else root.parent, _UNCHARACTERIZED), None)
    if path is None:
        warnings.warn(
            f"{root} has no {_UNCHARACTERIZED}, so the molecules whose geometry failed its makers' check are kept, "
            f"unlike in published results. Get it from {datasets.QM9.raw_url2}.",
            stacklevel=1,
        )
        return set()
    numbers = re.findall(r"^[ \t]*(\d+)\s", read_text(path), re.MULTILINE)
    if not numbers:
        raise PMHError(f"{path} lists no molecules. Get it again from {datasets.QM9.raw_url2}.")
    return set(map(int, numbers))


def _number(name: str) -> int:
    match = re.match(r"\s*gdb[_ ](\d+)", name, re.IGNORECASE)
    if match is None:
        raise ValueError
    return int(match[1])


def _sdf_records(file: Path) -> Iterator[Record]:
    """Joined to the table by name, so that a lost molecule moves no label. Bonds are not needed, and not read."""
    properties = _properties(beside(file, "gdb9.sdf.csv", _LAYOUT))

    def parse(lines: list[str]) -> Molecule:
        number, size = _number(lines[0]), int(lines[3][:3])
        atoms = [ELEMENTS[lines[4 + atom][31:34].strip()] for atom in range(size)]
        coordinates = [float(line[start : start + 10]) for line in lines[4 : 4 + size] for start in (0, 10, 20)]
        return Molecule(number, atoms, coordinates, properties[number].tolist())

    unseen = set(properties)
    for lines in _sdf_blocks(file):
        name = lines[0].strip()[:20]
        digits = re.search(r"\d+", name)
        if digits:
            unseen.discard(int(digits[0]))
        yield name, partial(parse, lines)
    yield from ((f"gdb_{number}", partial(parse, [])) for number in sorted(unseen))


def _sdf_blocks(file: Path) -> Iterator[list[str]]:
    lines: list[str] = []
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        for line in stream:
            if not line.startswith("$$$$"):
                if lines or line.strip():
                    lines.append(line)
            elif lines:
                yield lines
                lines = []
    if lines:
        yield lines


def _properties(path: Path) -> dict[int, np.ndarray]:
    table = read_table(path, ["mol_id", *UNITS])
    names = table.pop("mol_id")
    numbers = pd.to_numeric(names.str.extract(r"(?i)^gdb[_ ](\d+)$")[0])
    require_values(path, names, numbers.notna() & ~numbers.duplicated(), "a name of its own, such as gdb_1")
    # Orbital energies are never whole, so they show which decimal mark a spreadsheet used.
    mark = "," if table["homo"].str.contains(",").all() else "."
    columns = []
    for _, text in table.items():
        is_marked = ~text.str.contains("." if mark == "," else ",", regex=False)
        columns.append(pd.to_numeric(text.str.replace(mark, "."), errors="coerce"))
        require_values(path, text, columns[-1].notna() & is_marked, f"a plain number with {mark!r} as its decimal mark")
    return dict(zip(numbers.astype(int), np.column_stack(columns), strict=True))


def _xyz_records(first: Path) -> Iterator[Record]:
    def parse(path: Path) -> Molecule:
        lines = path.read_text(encoding="utf-8-sig").replace("*^", "e").splitlines()  # Mathematica's exponents
        rows = [lines[2 + atom].split() for atom in range(int(lines[0]))]
        coordinates = [float(value) for _, x, y, z, _charge in rows for value in (x, y, z)]
        properties = list(map(float, lines[1].split()[5:]))  # after "gdb", the number and three rotational constants
        return Molecule(_number(lines[1]), [ELEMENTS[row[0]] for row in rows], coordinates, properties)

    # A second copy in a subfolder would put a molecule in two splits.
    paths = (path for path in find(first.parent, "dsgdb9nsd_*.xyz") if path.parent == first.parent)
    return ((path.name, partial(parse, path)) for path in paths)


def _pyg_records(file: Path) -> Iterator[Record]:
    def parse(row: dict[str, Any]) -> Molecule:
        atoms, y = row["z"].tolist(), row["y"][0].double().numpy()
        # Its total energies are rounded to 1 meV, so they are put together from its atomisation energies.
        y[7:11] = y[12:16] + np.array([atoms.count(z) for z in ELEMENTS.values()]) @ FREE_ATOMS[:, 7:11] / 1000
        properties = y[: len(UNITS)] / np.where(SCALE == 1, 1, HAR2EV)
        return Molecule(_number(row["name"]), atoms, row["pos"].flatten().tolist(), properties.tolist())

    try:
        rows = torch.load(file, weights_only=True)
    except (RuntimeError, EOFError, KeyError, IndexError, pickle.UnpicklingError) as error:
        raise PMHError(f"{file} is not a whole file of plain tensors. Download QM9 again.") from error
    return ((f"item {index}", partial(parse, row)) for index, row in enumerate(rows))


def _parquet_records(file: Path) -> Iterator[Record]:
    def parse(number: int, symbols: Any, positions: Any, *properties: float) -> Molecule:
        return Molecule(number, [ELEMENTS[s] for s in symbols], np.concatenate(positions).tolist(), properties)

    columns = ["atomic_symbols", "pos", *(name.removesuffix("298") for name in UNITS)]
    try:
        table = pd.read_parquet(file, columns=columns)
    except ValueError as error:
        raise PMHError(f"{file} is not a whole Parquet file with the columns {columns}. Get it again.") from error
    rows = enumerate(table.itertuples(index=False), start=1)
    return ((f"row {number}", partial(parse, number, *row)) for number, row in rows)
