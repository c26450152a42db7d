"""For whoever has a GPU: the CUDA tests, then the speed benchmark in bf16, without and with ``torch.compile``.

It needs no network, and ends within ten minutes. Whatever has not finished by then is marked as such in the table.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.workloads import WORKLOADS
from pmh_lightning.report.tables import Table

ROOT = Path(__file__).parents[1]
#: One of each regime and of each kind of layer that a second pass treats apart, since all would compile too long.
_COMPILED = ("resnet18", "tiny_resnet", "mlp", "distilbert")
_SHARE_FOR_TESTS = 0.4


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries this command out")
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=580, help="the time after which nothing more runs")
    options = parser.parse_args(argv)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. For the CPU's figures, run python -m benchmarks.")
    deadline = time.monotonic() + options.seconds
    tests = _run(["pytest", "-q", "-m", "gpu", "tests"], _SHARE_FOR_TESTS * options.seconds)
    print("The tests did not finish." if tests is None else tests.stdout[-6000:], flush=True)
    jobs = [(name, False) for name in options.models] + [(name, True) for name in _COMPILED if name in options.models]
    rows = [
        [name, "yes" if compiled else "no", *_figures(name, compiled, options.device, deadline - time.monotonic())]
        for name, compiled in jobs
    ]
    card = f"{torch.cuda.get_device_name()}, bf16" if options.device == "cuda" else "CPU, float32"
    print(f"\n{card}, torch {torch.__version__}. The default step over a plain one:\n")
    print(Table("gpu", ["model", "compiled", "plain, ms", "time", "operations", "peak memory"], rows).markdown())
    return 1 if tests is None else tests.returncode


def _figures(model: str, compiled: bool, device: str, seconds: float) -> list[str]:
    """Each model has a process of its own, so that one that fails or runs late costs no other its row."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "result.json")
        command = ["benchmarks", "--models", model, "--variants", "default", "--device", device, "--out", str(path)]
        if (done := _run(command + ["--compile"] * compiled, seconds)) is None:
            return ["out of time", "", "", ""]
        if done.returncode:
            print(done.stdout[-3000:], flush=True)
            return ["failed", "", "", ""]
        (found,) = json.loads(path.read_bytes())["models"].values()
    ratios = found["variants"]["default"]
    operations = "" if compiled else f"{ratios['operations']:.2f}"
    return [f"{found['milliseconds']:.3g}", f"{ratios['time'][1]:.2f}", operations, f"{ratios['memory']:.2f}"]


def _run(module: list[str], seconds: float) -> subprocess.CompletedProcess[str] | None:
    if seconds <= 0:
        return None
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    try:
        return subprocess.run(
            [sys.executable, "-m", *module],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        return None


if __name__ == "__main__":
    sys.exit(main())
