import shutil
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("timm")

from PIL import Image
from pmh_tasks.chestxray.pneumonia import PneumoniaData

from pmh_lightning.errors import PMHError
from tests.tasks import image_samples as samples
from tests.tasks.image_samples import loaded, names
from tests.tasks.runs import REAL_DATA


def write(root="xrays/chest_xray"):
    """Each patient has two images, and pneumonia is a bright patch."""
    random = np.random.default_rng(0)
    for split, patients in {"train": range(30), "val": range(30, 32), "test": range(40, 50)}.items():
        for patient, take in np.ndindex(len(patients), 2):
            number, pixels = patients[patient], random.integers(0, 100, (40, 48), np.uint8)
            _save(Path(root, split, "NORMAL", f"IM-{number:04}-000{take}.jpeg"), pixels)
            pixels[10:30, 10:30] += 150
            _save(Path(root, split, "PNEUMONIA", f"person{number}_virus_{2 * number + take}.jpeg"), pixels)


def _save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


@pytest.mark.parametrize("layout", ["plain", "twice, as on Kaggle", "zipped", "without val"])
def test_each_layout_keeps_the_publishers_test_set_and_each_patient_in_one_split(layout):
    write()
    if layout.startswith("twice"):
        write("xrays/chest_xray/chest_xray")
    elif layout == "zipped":
        shutil.make_archive("xrays/ChestXRay2017", "zip", "xrays", "chest_xray")
        shutil.rmtree("xrays/chest_xray")
    elif layout == "without val":
        shutil.rmtree("xrays/chest_xray/val")
    data = loaded(PneumoniaData("xrays", size=16))
    assert (len(data.train_set) + len(data.val_set), len(data.test_set)) == (120 if "val" in layout else 128, 40)
    train, val = (
        {name.replace("-", "_").rpartition("_")[0] for name in names(x)} for x in (data.train_set, data.val_set)
    )
    assert val
    assert train.isdisjoint(val)
    assert data.test_set.columns[0].tolist() == [name.startswith("person") for name in names(data.test_set)]


def test_a_copy_that_has_mixed_the_patients_is_refused():
    write()
    Path("xrays/chest_xray/train/NORMAL/IM-0003-0001.jpeg").rename("xrays/chest_xray/test/NORMAL/IM-0003-0001.jpeg")
    with pytest.raises(PMHError, match="such as im-0003, are in both"):
        loaded(PneumoniaData("xrays"))


def test_the_publishers_own_split_is_taken():
    if not (listing := REAL_DATA / "pneumonia/split.txt").exists():
        pytest.skip("the list of the publisher's files is absent")
    _save(Path("one.jpeg"), np.zeros((8, 8), np.uint8))
    for path in (Path("xrays", line) for line in listing.read_text().split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy("one.jpeg", path)
    data = loaded(PneumoniaData("xrays"))
    assert (len(data.train_set) + len(data.val_set), len(data.test_set)) == (5232, 624)
    assert data.test_set.columns[0].sum() == 390


def test_the_built_in_config_learns_and_is_tested_under_every_shift(capsys):
    write()
    options = "--data.root xrays --data.size 32 --data.batch_size 16 --trainer.max_epochs 5 --model.learning_rate 0.01"
    found = samples.fit_and_test("chestxray_pneumonia", f"{samples.TINY_RESNET} {options}", capsys)
    assert found["test/accuracy"] > 0.9
    assert sum(name.startswith("test/accuracy/") for name in found) == 13
