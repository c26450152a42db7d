"""How the time and the memory of reading two CSV files grow with their rows and their columns.

Run ``python -m benchmarks.tables``. Each size is read in a process of its own.
"""

import multiprocessing
import resource
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from pmh_lightning.domains.tables.data import TableData

_SIZES = ((100_000, 20), (1_000_000, 20), (1_000, 1_000), (1_000, 10_000))


def main() -> None:
    print("| rows | columns | CPU seconds | peak memory, MB | setting up again, s |\n|---:|---:|---:|---:|---:|")
    for rows, columns in _SIZES:
        with tempfile.TemporaryDirectory() as folder:
            paths = [str(Path(folder, name)) for name in ("source.csv", "deployment.csv")]
            for job, arguments in ((_write, (paths, rows, columns)), (_measured, (paths,))):
                with multiprocessing.get_context("fork").Pool(1) as pool:
                    found = pool.apply(job, arguments)
        print("| {:,} | {:,} | {:.1f} | {:,.0f} | {:.3f} |".format(rows, columns, *found or ()), flush=True)


def _write(paths: list[str], rows: int, columns: int) -> None:
    random = np.random.default_rng(0)
    for shift, path in enumerate(paths):
        numbers = {f"x{index}": random.normal(shift, size=rows).round(4) for index in range(columns)}
        csv.write_csv(pa.table(numbers | {"label": random.integers(3, size=rows)}), path)


def _measured(paths: list[str]) -> tuple[float, float, float]:
    warnings.simplefilter("ignore")
    before, times = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, [time.process_time()]
    for _ in range(2):
        TableData(paths[0], paths[1]).setup("fit")
        times.append(time.process_time())
    megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    return times[1] - times[0], megabytes, times[2] - times[1]


if __name__ == "__main__":
    main()
