from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from pmh_tasks.digits.data import DigitsData, digit_splits
from pmh_tasks.digits.shifts import estimated_illumination, illumination

from pmh_lightning.cli import main
from pmh_lightning.study import StudyResult


def test_the_splits_share_no_image():
    images = torch.cat([split.tensors[0] for split in digit_splits()])
    assert len(images.unique(dim=0)) == 1797


def test_the_estimate_from_pairs_finds_the_illumination():
    real, estimated = illumination().basis.flatten(1) / 8, estimated_illumination().basis.flatten(1)
    assert len(estimated) == 4
    assert torch.linalg.svdvals(real @ estimated.T).min() > 0.99


def test_the_matched_arm_is_robust_and_the_controls_are_not():
    main(["study", "digits", "--out=out", "--seeds=1", "--trainer.limit_val_batches=0"])
    runs = {run.arm: run.metrics for run in StudyResult.load("out").runs}
    assert min(metrics["clean"] for metrics in runs.values()) > 0.93
    assert min(runs[arm]["shifted"] for arm in ("matched", "augment")) > 0.92
    assert max(runs[arm]["shifted"] for arm in ("erm", "isotropic", "wrong", "signal")) < 0.8
    assert runs["matched"]["drift"] < 0.6 * runs["augment"]["drift"] < 0.2 * runs["erm"]["drift"]


@pytest.mark.parametrize(("device", "pins"), [("cpu", False), ("mps", False), ("cuda", True)])
def test_loaders_pin_memory_for_a_gpu_alone(device, pins):
    (data := DigitsData()).setup("fit")
    data.trainer = SimpleNamespace(world_size=1, strategy=SingleDeviceStrategy(device))
    assert [data.train_dataloader().pin_memory, data.predict_dataloader().pin_memory] == [pins, pins]
