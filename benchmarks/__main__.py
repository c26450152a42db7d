"""Prints the time, the operations and the peak memory of each kind of step over a plain step's, as Markdown."""

import argparse
import json
import platform
from pathlib import Path
from typing import Any

import torch

from benchmarks import ratios
from benchmarks.steps import CYCLE, measure
from benchmarks.variants import VARIANTS
from benchmarks.workloads import WORKLOADS
from pmh_lightning._trainers import lightning_hushed

#: Short steps need this many times the rounds.
_MORE_ROUNDS = {"gin": 5, "tiny_resnet": 15, "tiny_bert": 15, "mlp": 50}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--cycles", type=int, default=3, help=f"timed rounds, in multiples of {CYCLE}")
    parser.add_argument("--batch-size", type=int, help="in place of each model's own")
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    parser.add_argument("--out", type=Path, help="a JSON file for the figures, whose other models are kept")
    options = parser.parse_args(argv)
    variants = [v for v in VARIANTS if v in {"plain", *options.variants, *map(ratios.BY_HAND.get, options.variants)}]
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else platform.machine() + " CPU"
    setup = f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}, compiled: {options.compile}"
    results: dict[str, Any] = (
        json.loads(options.out.read_bytes()) if options.out and options.out.exists() else {"setup": setup, "models": {}}
    )
    if results["setup"] != setup:
        parser.error(f"{options.out} holds figures from {results['setup']}. Give another file as --out.")

    for name in options.models:
        make, on_cpu, on_gpu = WORKLOADS[name]
        rows = options.batch_size or (on_gpu if options.device == "cuda" else on_cpu)
        torch.manual_seed(0)
        torch.compiler.reset()
        rounds = CYCLE * options.cycles * _MORE_ROUNDS.get(name, 1)
        measured = measure(make(rows), variants, rounds, options.device, options.compile)
        results["models"][f"{name}, {rows} samples"] = ratios.ratios_of(measured)
        if options.out:
            options.out.write_text(json.dumps(results) + "\n")
    print(setup)
    for table in ratios.tables(results["models"]):
        print(f"\n{table.name.capitalize()} / plain\n\n{table.markdown()}")


if __name__ == "__main__":
    with lightning_hushed():
        main()
