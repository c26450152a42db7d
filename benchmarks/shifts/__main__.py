"""Measures the pairs that the results file lacks, and prints the tables. The same command resumes."""

import json
import shlex
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.data_sets import parser_for, write_results
from benchmarks.shifts import tables
from benchmarks.shifts.data import PAIRS
from benchmarks.shifts.regimes import REGIMES, WholePair

RESULTS = Path(__file__).with_name("results.json")


def main(argv: list[str] | None = None) -> None:
    only = "Patterns of cases, such as 'no_labels/gas-*'."
    parser = parser_for("shifts", __doc__, RESULTS, work="A folder for the studies.", only=only)
    parser.add_argument("--study", default="", help="Further options of pmh study, as in --study='--seeds 1'.")
    parser.add_argument("--refit", action="store_true", help="Measure the whole pairs' arms for tables again.")
    given = parser.parse_args(argv)
    results = json.loads(given.results.read_bytes()) if given.results.exists() else {}
    if given.data is not None:
        from benchmarks.shifts.runs import measure, refitted  # the tables need no Lightning

        pairs = [pair for pair in PAIRS if pair.is_in(given.half)]
        cases = {f"{regime}/{pair.name}": (pair, regime) for regime in REGIMES for pair in pairs}
        for name, case in cases.items():
            is_refitted = given.refit and name in results and isinstance(REGIMES[case[1]], WholePair)
            if (name in results and not is_refitted) or not any(fnmatch(name, pattern) for pattern in given.only):
                continue
            if is_refitted:
                results[name] = refitted(results[name], *case, given.data, given.work)
            else:
                results[name] = measure(*case, given.data, given.work, shlex.split(given.study))
            print(name, results[name]["recommended"], results[name]["accuracy"]["recommended"], flush=True)
            write_results(given.results, results)
    for table in tables.all_of(results):
        print(f"\n{table.name}\n\n{table.markdown()}")


if __name__ == "__main__":
    main()
