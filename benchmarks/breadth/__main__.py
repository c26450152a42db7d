"""Checks the default callback's choices on many architectures, and keeps the outcomes in ``results.json``.

An architecture that was right at every precision is not run again, unless it is named.
"""

import argparse
import json
from pathlib import Path

from benchmarks.breadth.architectures import ARCHITECTURES
from benchmarks.breadth.runs import PRECISIONS, RIGHT, outcomes

RESULTS = Path(__file__).with_name("results.json")


def main(names: list[str]) -> None:
    results = json.loads(RESULTS.read_bytes()) if RESULTS.exists() else {}
    done = [name for name, row in results.items() if row["outcomes"] == dict.fromkeys(PRECISIONS, RIGHT)]
    for name in names or [name for name in ARCHITECTURES if name not in done]:
        each = ARCHITECTURES[name]
        row = {"library": each.library, "place": each.place, "features": each.features}
        results[name] = row | {"outcomes": outcomes(each)}
        print(name, results[name]["outcomes"], flush=True)
        lines = [f"{json.dumps(key)}: {json.dumps(results[key])}" for key in ARCHITECTURES if key in results]
        RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.breadth", description=__doc__)
    parser.add_argument("names", nargs="*", help="the architectures to run; by default, all")
    main(parser.parse_args().names)
