"""How a ``Subspace``'s time and memory grow with its rank and with the size of an image."""

import argparse
import statistics

import torch

from benchmarks.meter import peak_growth, timed
from pmh_lightning.nuisance import Subspace
from pmh_lightning.report.tables import Table

_ROWS = 16
_SIZES = ((64, 224), (32, 224), (16, 224), (64, 112), (64, 56))


def table(device: torch.device) -> Table:
    rows = [
        ["rank", "image", "basis, MB", "peak, MB", "peak / (rank + rows) · d", f"{_ROWS} draws, ms", "ns / rank · d"]
    ]
    for rank, side in _SIZES:
        x = torch.zeros(_ROWS, 3, side, side, device=device)
        peaks: list[int] = []
        seconds: list[float] = []
        with peak_growth(device, peaks.append):
            nuisance = Subspace(torch.randn(rank, *x.shape[1:], device=device), 0.1)
            nuisance.sample(x)
        for _ in range(21):
            with timed(device, seconds.append):
                nuisance.sample(x)
        basis, median = nuisance.basis, statistics.median(seconds)
        figures = basis.nbytes / 1e6, peaks[0] / 1e6, peaks[0] / (basis.nbytes + x.nbytes), 1e3 * median
        rows.append([str(rank), f"3×{side}×{side}", *(f"{f:.1f}" for f in (*figures, 1e9 * median / basis.numel()))])
    return Table("subspace", rows[0], rows[1:])


if __name__ == "__main__":
    argparse.ArgumentParser("python -m benchmarks.subspace", description=__doc__).parse_args()
    print(table(torch.device("cuda" if torch.cuda.is_available() else "cpu")).markdown())
