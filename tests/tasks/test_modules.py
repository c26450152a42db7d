"""What holds for every task's module."""

import re
from pathlib import Path

import pmh_tasks
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel

from pmh_lightning.bases import schedules
from pmh_lightning.errors import PMHError


def test_a_module_takes_nothing_from_the_library_but_its_errors_base_classes_and_backbones():
    patterns = ("*model.py", "vit.py")
    files = [
        file
        for pattern in patterns
        for file in Path(pmh_tasks.__file__).parent.rglob(pattern)
        if file.parent.name != "own"
    ]
    assert {name for file in files for name in re.findall(r"pmh_lightning[.\w]*", file.read_text())} == {
        "pmh_lightning.errors",
        "pmh_lightning.bases",
        "pmh_lightning.domains.images.backbones",
    }


def one_cycle(module, learning_rate, weight_decay):
    return schedules.one_cycle(module, torch.optim.AdamW(module.parameters(), learning_rate))


@pytest.mark.parametrize("schedule", [one_cycle, schedules.adamw_on_a_cosine, schedules.adamw_on_a_line])
def test_a_schedule_peaks_early_and_ends_near_zero_and_a_run_without_an_end_is_refused(schedule):
    if schedule is schedules.adamw_on_a_line:
        pytest.importorskip("transformers")
    rates = []

    class Scheduled(BoringModel):
        def on_train_batch_start(self, batch, batch_idx):
            rates.append(self.optimizers().param_groups[0]["lr"])

        def configure_optimizers(self):
            return schedule(self, 0.1, 0.0)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    Trainer(accelerator="cpu", max_steps=40, **quiet).fit(Scheduled())
    assert 0 < rates.index(max(rates)) < 8
    assert (max(rates), rates[-1]) == pytest.approx((0.1, 0), abs=0.003)
    with pytest.raises(PMHError, match="schedule needs an end"):
        Trainer(accelerator="cpu", max_epochs=-1, **quiet).fit(Scheduled())
