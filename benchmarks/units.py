"""Whether perturbing whole batches, which is cheaper, trains as good a model as perturbing rows of every batch.

It resumes from benchmarks/units.json, and prints the table.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer, seed_everything
from pmh_tasks.cifar10.data import MEAN, STD, CIFAR10Data
from pmh_tasks.cifar10.model import ResNet18
from pmh_tasks.cifar10.shifts import pixel_noise
from pmh_tasks.digits.data import DigitsData
from pmh_tasks.digits.model import DigitsMLP
from pmh_tasks.digits.shifts import estimated_illumination, illumination
from scipy import stats
from torch.utils.data import default_collate

from pmh_lightning import PMHCallback
from pmh_lightning._trainers import QUIET, lightning_hushed
from pmh_lightning.nuisance import Blur, InPixels, Nuisance
from pmh_lightning.report.tables import Table

RESULTS = Path(__file__).with_suffix(".json")
SEEDS = {"digits, uneven light": 10, "CIFAR-10, blur": 3, "CIFAR-10, noise": 3}
_DRAWS = 3


def run(case: str, unit: Any, seed: int, cifar10: str) -> list[float]:
    """The accuracy in % on the validation images, clean and shifted."""
    seed_everything(seed, verbose=False)
    options: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0, **QUIET}
    model: Any
    data: Any
    nuisance: Nuisance
    shift: Nuisance
    if case.startswith("digits"):
        model, data, nuisance, shift = DigitsMLP(), DigitsData(), estimated_illumination(), illumination()
        options["max_epochs"] = 30
    else:
        model, data = ResNet18(width=16, stem_stride=2), CIFAR10Data(cifar10)
        nuisance = shift = pixel_noise() if case.endswith("noise") else InPixels(Blur(), mean=MEAN, std=STD)
        options |= {"max_epochs": 6, "precision": "bf16-mixed"}
    Trainer(accelerator="cpu", callbacks=[PMHCallback(nuisance, unit=unit)], **options).fit(model, data)
    x, y = data.on_after_batch_transfer(default_collate(list(data.val_set)), 0)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        views = [x, *(x + shift.sample(x, generator) for _ in range(_DRAWS))]
        right = torch.stack([model.eval()(view).argmax(dim=1) == y for view in views]).float()
    return [round(100 * float(part.mean()), 2) for part in (right[0], right[1:])]


def table(results: dict[str, list[list[float]]]) -> Table:
    def cells(case: str) -> Iterator[str]:
        for column in range(2):
            rows, batches = ([run[column] for run in results[f"{case}/{unit}"]] for unit in ("rows", "batches"))
            low, high = stats.ttest_rel(batches, rows).confidence_interval()
            yield f"{sum(rows) / len(rows):.1f}"
            yield f"{(low + high) / 2:+.1f} ± {(high - low) / 2:.1f}".replace("-", "−")

    header = ["", "seeds", "clean by rows, %", "batches − rows", "shifted by rows, %", "batches − rows"]
    return Table("units", header, [[case, str(seeds), *cells(case)] for case, seeds in SEEDS.items()])


def main(cifar10: str) -> None:
    results = json.loads(RESULTS.read_bytes()) if RESULTS.exists() else {}
    for case, seeds in SEEDS.items():
        for seed in range(seeds):
            for unit in ("rows", "batches"):
                if len(runs := results.setdefault(f"{case}/{unit}", [])) <= seed:
                    runs.append(run(case, unit, seed, cifar10))
                    RESULTS.write_text(json.dumps(results) + "\n")
    print(table(results).markdown())


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.units", description=__doc__)
    parser.add_argument("--data", required=True, help="the folder that holds CIFAR-10")
    with lightning_hushed():
        main(parser.parse_args().data)
