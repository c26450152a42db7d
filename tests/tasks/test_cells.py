from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("timm")

from PIL import Image
from pmh_tasks.segmentation.cells import BloodCellsData

from pmh_lightning.errors import PMHError
from tests.tasks import image_samples as samples
from tests.tasks.image_samples import loaded, names

ROWS, COLUMNS = np.indices((64, 64))


def write():
    """A dark nucleus in a paler disc. The second laboratory's stain is weaker, on a darker ground."""
    random = np.random.default_rng(0)
    for laboratory, shades in {"Dataset 1": (230, 150, 60), "Dataset 2": (140, 110, 80)}.items():
        Path("cells", laboratory).mkdir(parents=True)
        for number, (row, column) in enumerate(random.integers(22, 42, (60, 2))):
            classes = 2 - np.digitize(np.hypot(ROWS - row, COLUMNS - column), (12, 22))
            pixels = np.take(shades, classes)[..., None] + random.integers(-5, 5, (64, 64, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(f"cells/{laboratory}/{number:03}.bmp")
            Image.fromarray(np.uint8([7, 128, 255])[classes]).save(f"cells/{laboratory}/{number:03}.png")


def test_the_masks_shades_are_the_classes_and_no_scored_image_is_learnt_from():
    write()
    data = loaded(BloodCellsData("cells", size=64))
    pixels, classes, _ = data.test_set[0]
    assert [round(pixels[0][classes == each].float().mean().item(), -1) for each in range(3)] == [230, 150, 60]
    scored = [data.shifted(split)["second_laboratory"] for split in (data.val_set, data.test_set)]
    assert len({name for part in (data.target_set._cells, *scored) for name in names(part)}) == 60
    assert [len(part) for part in (data.target_set, *scored)] == [24, 6, 30]
    assert len(data.target_set[0]) == 1


def test_an_image_without_a_mask_is_named():
    write()
    Path("cells/Dataset 2/007.png").unlink()
    with pytest.raises(PMHError, match=r"007\.bmp has no mask 007\.png"):
        loaded(BloodCellsData("cells"))


def test_the_built_in_config_learns_both_laboratories_from_ones_masks(capsys):
    write()
    options = "--data.root cells --data.size 64 --data.batch_size 8 --trainer.max_epochs 10 --model.learning_rate 0.01"
    tiny = "--model.network test_resnet --model.pretrained false --model.pyramid_width 16"
    found = samples.fit_and_test("segmentation_cells", f"{tiny} {options}", capsys)
    assert found["test/miou/second_laboratory"] > 0.75
