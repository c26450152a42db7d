"""Fine-tunes a network on each pair of domains by each method, and prints the tables. The same command resumes."""

import json
from fnmatch import fnmatch
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.data_sets import parser_for, write_results
from benchmarks.finetuning import tables
from benchmarks.finetuning.data import PAIRS, REGIMES
from benchmarks.finetuning.networks import RECIPES
from benchmarks.finetuning.peers import PEERS
from benchmarks.finetuning.runs import ARMS, scores, trained
from pmh_lightning._trainers import lightning_hushed

RESULTS = Path(__file__).with_name("results.json")


def main(argv: list[str] | None = None) -> None:
    only = "Patterns of runs, such as 'even/pacs-*/matched/0'."
    parser = parser_for("finetuning", __doc__, RESULTS, work="A folder for the decoded data.", only=only)
    parser.add_argument("--seeds", type=int, default=1, help="The number of seeds. By default it is 1.")
    given = parser.parse_args(argv)
    results: dict[str, Any] = json.loads(given.results.read_bytes()) if given.results.exists() else {}
    pairs = [pair for pair in PAIRS if pair.is_in(given.half)]
    for seed, pair, method in product(range(given.seeds), pairs if given.data else [], [*ARMS, *PEERS]):
        if method == "batch_norm" and not RECIPES[pair.data_set].has_batch_norm:
            continue
        network = None
        for regime in REGIMES:
            name = f"{regime}/{pair.name}/{method}/{seed}"
            if name in results or not any(fnmatch(name, pattern) for pattern in given.only):
                continue
            case = pair.case(given.data, given.work, is_skewed=regime == "skewed")
            if network is None or method != "erm":  # plain training never sees the deployment
                network, seconds = trained(method, RECIPES[pair.data_set], case, seed)
            results[name] = scores(network, case) | {"seconds": round(seconds, 1)}
            if method in PEERS:  # no study chooses among them
                del results[name]["answers"]
            print(name, results[name]["accuracy"], flush=True)
            write_results(given.results, results)
    for table in tables.all_of(results):
        print(f"\n{table.name}\n\n{table.markdown()}")


if __name__ == "__main__":
    with lightning_hushed():
        main()
