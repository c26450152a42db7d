import os
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
from pmh_tasks.office.data import OfficeData

from pmh_lightning.cli import main
from pmh_lightning.errors import PMHError
from pmh_lightning.study import StudyResult

REAL = Path(os.environ.get("PMH_DATA", Path(__file__).parents[3] / "shared/data")).resolve() / "office"


def write(path, rows, seed, words=800):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    counts = np.random.default_rng(seed).integers(0, 9, (rows, 800), dtype=np.uint8)
    counts[0] = counts[:, words:] = 0
    scipy.io.savemat(path, {"fts": counts, "labels": (np.arange(rows)[:, None] % 10 + 1).astype(np.uint8)})


def test_the_splits_are_disjoint_and_scaled_by_the_training_rows_alone():
    write("root/surf/Amazon_SURF_L10.MAT", 200, 0), write("root/Caltech10_SURF_L10.mat", 100, 1)
    data = OfficeData("root", target="caltech")
    data.setup("fit")
    shifted = [data.shifted(split)["caltech"] for split in (data.val_set, data.test_set)]
    splits = [data.train_set, data.val_set, data.test_set, data.target_set, *shifted]
    assert [len(split) for split in splits] == [140, 30, 30, 35, 16, 49]
    assert [len(torch.cat([split.tensors[0] for split in own]).unique(dim=0)) for own in (splits[:3], splits[3:])] == [
        200,
        100,
    ]
    assert data.train_set.tensors[0].mean(0).abs().max() < 1e-4 < data.target_set.tensors[0].mean(0).abs().max()
    assert data.train_set.tensors[1].unique().tolist() == list(range(10))


def test_a_feature_that_training_never_shows_stays_small_in_the_target():
    write("amazon_SURF_L10.mat", 100, 0, words=799), write("webcam_SURF_L10.mat", 100, 1)
    (data := OfficeData(".")).setup("fit")
    assert 0 < data.target_set.tensors[0][:, -1].max() < 1


def test_missing_and_damaged_files_are_named():
    with pytest.raises(PMHError, match=r"does not exist.*amazon_SURF_L10\.mat"):
        OfficeData("nowhere").setup("fit")
    write("amazon_SURF_L10.mat", 100, 0)
    Path("webcam_SURF_L10.mat").write_bytes(Path("amazon_SURF_L10.mat").read_bytes()[:500])
    with pytest.raises(PMHError, match=r"webcam_SURF_L10\.mat is not a whole"):
        OfficeData(".").setup("fit")


@pytest.mark.skipif(not REAL.exists(), reason=f"no Office-Caltech-10 in {REAL}")
def test_a_study_on_the_real_features_has_coral_and_a_preflight_that_finds_no_gap():
    options = ["--data.root", str(REAL), "--trainer.max_epochs", "3", "--arms", "erm", "matched", "coral"]
    main(["study", "office", "--out", "out", "--seeds", "1", "--trainer.limit_val_batches=0", *options])
    result = StudyResult.load("out")
    assert (result.preflight["eigengap"].value < 1.1, result.preflight.status) == (True, "caution")
    assert all(run.metrics["clean"] > 0.6 and run.metrics["shifted"] > 0.25 for run in result.runs)
    assert result.runs[0].metrics["shifted"] == result.runs[0].metrics["shifted/webcam"] < 0.6
