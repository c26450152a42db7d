"""Time and memory of QM9's reader on generated files of the data set's full size."""

import argparse
import re
import tempfile
import time
from pathlib import Path

import numpy as np
from pmh_tasks.qm9.data import QM9Data
from pmh_tasks.qm9.molecules import UNITS

_ATOMS = 18  # QM9's mean


def _write(root: Path, count: int) -> None:
    """In MoleculeNet's layout. Every molecule has the same atoms, which costs a reader as much as any."""
    random = np.random.default_rng(0)
    atoms = "".join(f"{x:10.4f}{y:10.4f}{z:10.4f} C  {'  0' * 12}\n" for x, y, z in random.normal(size=(_ATOMS, 3)))
    block = f"\n\n\n{_ATOMS:3}{_ATOMS:3}{'  0' * 8}999 V2000\n{atoms}" + "  1  2  1  0  0  0  0\n" * _ATOMS
    with (root / "gdb9.sdf").open("w") as structures, (root / "gdb9.sdf.csv").open("w") as table:
        table.write(f"mol_id,A,B,C,{','.join(UNITS)},u0_atom,u298_atom,h298_atom,g298_atom\n")
        for number in range(1, count + 1):
            structures.write(f"gdb_{number}{block}M  END\n$$$$\n")
            table.write(f"gdb_{number},{','.join(f'{value:.6f}' for value in random.normal(size=19).tolist())}\n")
    excluded = range(1, round(count * 3_054 / 133_885) + 1)
    (root / "uncharacterized.txt").write_text("".join(f"{number} C C C 1.0\n" for number in excluded))


def _megabytes(field: str) -> float:
    """From Linux: the resident size now (VmRSS), or at its peak (VmHWM)."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.index_sizes_qm9", description=__doc__)
    parser.add_argument("--molecules", type=int, default=133_885)
    count = parser.parse_args(argv).molecules
    with tempfile.TemporaryDirectory() as root:
        _write(Path(root), count)
        before, times = _megabytes("VmRSS"), [time.perf_counter()]
        for file in Path(root).iterdir():
            with file.open() as lines:
                sum(1 for _ in lines)
        times.append(time.perf_counter())
        (data := QM9Data(root)).setup("fit")
        next(iter(data.train_dataloader()))
        counting, setup = np.diff([*times, time.perf_counter()])
    rows = " / ".join(f"{len(part):,}" for part in (data.train_set, data.val_set, data.test_set))  # type: ignore[arg-type]
    print(f"{rows} molecules: {setup:.1f} s to the first batch, {setup / counting:.0f} times as long as counting lines")
    print(f"peak: {_megabytes('VmHWM') - before:.0f} MB above the imports")


if __name__ == "__main__":
    main()
