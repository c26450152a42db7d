"""Where PMH's cost in clean accuracy on CIFAR-10 comes from, measured on the validation images.

Each trial is one seed of the task's reduced run, with other options. The same command resumes.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import torch
from pmh_tasks.cifar10.data import CIFAR10Data
from pmh_tasks.cifar10.model import ResNet18
from pmh_tasks.cifar10.shifts import pixel_noise
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn
from torch.utils.data import DataLoader

from pmh_lightning.report.tables import Table

RESULTS = Path(__file__).with_suffix(".json")
_SIZE = Path(__file__).with_name("tasks") / "sizes" / "cifar10.yaml"
_DRAWS = 3
_TRAINING_BATCHES = 50

#: Each trial's arm, and the arguments that its callback is given.
TRIALS: dict[str, tuple[str, dict[str, str | float]]] = {
    "plain": ("erm", {}),
    "defaults": ("matched", {"unit": "batches", "weight": 1}),
    "light_penalty": ("matched", {"unit": "rows", "fraction": 0.0625, "weight": 0.25}),
    "light_augmentation": ("augment", {"unit": "rows", "fraction": 0.0625}),
    "more_augmentation": ("augment", {"unit": "rows", "fraction": 0.25}),
}


def trained(trial: str, cifar10: str, folder: Path) -> ResNet18:
    arm, changes = TRIALS[trial]
    checkpoint = folder / "runs" / f"{arm}-0" / "last.ckpt"
    if not checkpoint.with_name("run.json").exists():
        study = ["study", "cifar10", "--config", _SIZE, "--data.root", cifar10, "--seeds", 1, "--arms", arm]
        study += [f"--pmh.{name}={value}" for name, value in changes.items()]
        subprocess.run(list(map(str, [sys.executable, "-m", "pmh_lightning", *study, "--out", folder])), check=True)
    return ResNet18.load_from_checkpoint(checkpoint, map_location="cpu", weights_only=True)


@torch.no_grad()
def accuracy(model: nn.Module, batches: Iterable[tuple[Tensor, ...]]) -> float:
    is_right = torch.cat([model.eval()(x).argmax(dim=1) == y for x, y in batches])
    return round(100 * float(is_right.float().mean()), 2)


def measure(model: nn.Module, data: CIFAR10Data) -> list[float]:
    """Accuracy in %: on training images, on validation images clean and noisy, and those two with new statistics."""
    torch.manual_seed(0)
    train, clean = (
        [data.on_after_batch_transfer(batch, 0) for batch in islice(DataLoader(rows, 128), _TRAINING_BATCHES)]
        for rows in (data.train_set, data.val_set)
    )
    generator = torch.Generator().manual_seed(0)
    noisy = [(x + pixel_noise().sample(x, generator), y) for x, y in clean * _DRAWS]
    as_trained = [accuracy(model, batches) for batches in (train, clean, noisy)]
    update_bn(train, model)
    return [*as_trained, accuracy(model, clean), accuracy(model, noisy)]


def table(results: dict[str, list[float]]) -> Table:
    header = ["arm", "settings", "training images, %", "clean", "noisy", "with clean statistics: clean", "noisy"]
    rows = []
    for trial, (arm, changes) in TRIALS.items():
        settings = ", ".join(f"{name} {value}" for name, value in changes.items()) or "the defaults"
        rows.append([arm, settings, *(f"{x:.1f}" for x in results[trial])])
    return Table("clean_cost", header, rows, text_columns=2)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.clean_cost", description=__doc__)
    parser.add_argument("--data", required=True, help="the folder that holds CIFAR-10")
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=TRIALS, help="by default, all")
    parser.add_argument("--work", type=Path, default=Path("runs/clean_cost"), help="a folder for the studies")
    parser.add_argument("--results", type=Path, default=RESULTS, help="by default, the published results")
    options = parser.parse_args(argv)
    results = json.loads(options.results.read_bytes()) if options.results.exists() else {}
    data = CIFAR10Data(options.data)
    data.setup("fit")
    for trial in options.trials:
        if trial not in results:
            results[trial] = measure(trained(trial, options.data, options.work / trial), data)
            options.results.write_text(json.dumps(results) + "\n")
        print(trial, results[trial])


if __name__ == "__main__":
    main()
