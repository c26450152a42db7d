"""Prints the benchmark's tables as Markdown."""

import argparse
import platform

import numpy as np
import torch

from benchmarks import subspace
from benchmarks.steps import CYCLE, Measurements, measure
from benchmarks.variants import VARIANTS
from benchmarks.workloads import WORKLOADS
from pmh_lightning._core.trainers import lightning_hushed

_REFERENCE = {"paired": "paired by hand"}
_QUICK_MODELS = {
    "gin": 5,
    "tiny_resnet": 15,
    "tiny_bert": 15,
    "mlp": 50,
}  # their steps are short, and so need more rounds


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--cycles", type=int, default=3, help=f"timed rounds, in multiples of {CYCLE}")
    parser.add_argument("--batch-size", type=int, help="in place of each model's own")
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    options = parser.parse_args(argv)
    variants = [v for v in VARIANTS if v in {"plain", *options.variants, *map(_REFERENCE.get, options.variants)}]

    results = {}
    for name in options.models:
        make, on_cpu, on_gpu = WORKLOADS[name]
        rows = options.batch_size or (on_gpu if options.device == "cuda" else on_cpu)
        torch.manual_seed(0)
        torch.compiler.reset()
        rounds = CYCLE * options.cycles * _QUICK_MODELS.get(name, 1)
        results[f"{name}, {rows} rows"] = measure(make(rows), variants, rounds, options.device, options.compile)

    hardware = torch.cuda.get_device_name() if options.device == "cuda" else platform.machine() + " CPU"
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}, compiled: {options.compile}")
    print("\nStep time / plain: the median, and the quartiles")
    ratios = [(v, "plain") for v in variants[1:]] + [pair for pair in _REFERENCE.items() if pair[0] in variants]
    _print_table(
        [["", *results], ["plain, ms", *(f"{1e3 * np.median(m.seconds['plain']):.4g}" for m in results.values())]]
        + [[a if b == "plain" else f"{a} / {b}", *(_time_ratio(m, a, b) for m in results.values())] for a, b in ratios]
    )
    if not options.compile:
        print("\nOperations / plain")
        counts = [{v: np.mean(m.operations[v]) for v in variants} for m in results.values()]
        _print_table(
            [["", *results], ["plain", *(f"{count['plain']:.0f}" for count in counts)]]
            + [[v, *(f"{count[v] / count['plain']:.2f}" for count in counts)] for v in variants[1:]]
        )
    print("\nPeak memory / plain")
    peaks = [m.peak_bytes for m in results.values()]
    _print_table(
        [["", *results], ["plain, MB", *(f"{peak['plain'] / 1e6:.4g}" for peak in peaks)]]
        + [[v, *(f"{peak[v] / peak['plain']:.2f}" for peak in peaks)] for v in variants[1:]]
    )
    print("\nSubspace")
    _print_table(subspace.table(torch.device(options.device)))


def _time_ratio(measured: Measurements, variant: str, reference: str) -> str:
    """Of steps in the same round. The default's steps may differ within a cycle, so its ratios are of whole cycles."""
    group = CYCLE if variant.startswith("default") else 1
    seconds, reference_seconds = (np.reshape(measured.seconds[v], (-1, group)).sum(1) for v in (variant, reference))
    low, median, high = np.quantile(seconds / reference_seconds, [0.25, 0.5, 0.75])
    return f"{median:.2f} ({low:.2f}–{high:.2f})"


def _print_table(rows: list[list[str]]) -> None:
    print()
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("| " + " | ".join(row) + " |")


if __name__ == "__main__":
    with lightning_hushed():
        main()
