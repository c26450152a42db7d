import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("timm")

from PIL import Image
from pmh_tasks.segmentation.data import StreetScenesData
from pmh_tasks.segmentation.model import Segmenter
from pmh_tasks.segmentation.scores import Overlaps
from sklearn.metrics import jaccard_score

from pmh_lightning.errors import PMHError
from tests.tasks import image_samples as samples
from tests.tasks.dense_samples import write_streets
from tests.tasks.image_samples import colour, loaded, names
from tests.tasks.runs import studied

SIZES = {"height": 36, "target_height": 36, "crop": 32, "val_share": 0.1}
TINY = f"{samples.TINY_RESNET} --model.pyramid_width 16 --data.root streets --data.num_workers 0 " + " ".join(
    f"--data.{name} {value}" for name, value in SIZES.items()
)
#: From Cityscapes' table of labels.
CLASS_OF_ID = {7: 0, 23: 10, 26: 13, 32: 17, 1: 255}


def streets(stage="fit", **options):
    return loaded(StreetScenesData("streets", **SIZES | options), stage)


def pack():
    """As downloaded: GTA5 in parts, and each archive with its own top folder."""
    for kind in ("images", "labels"):
        for path in list(Path("streets/GTA5", kind).iterdir()):
            part = Path(f"parts/{1 + int(path.stem) // 13:02d}_{kind}", kind)
            part.mkdir(parents=True, exist_ok=True)
            path.rename(part / path.name)
    shutil.rmtree("streets/GTA5")
    for part in Path("parts").iterdir():
        shutil.make_archive(f"streets/{part.name}", "zip", part)
    for kind in ("leftImg8bit", "gtFine"):
        shutil.make_archive(f"streets/{kind}_trainvaltest", "zip", "streets/cityscapes", kind)
    shutil.rmtree("streets/cityscapes")


@pytest.mark.parametrize("packed", [False, True])
def test_every_pixel_keeps_its_class_and_no_image_is_in_two_splits(packed):
    write_streets("streets")
    if packed:
        pack()
    data = streets()
    source = [data.train_set, data.val_set, data.test_set]
    assert sorted(name for split in source for name in names(split)) == [f"{n:05d}.png" for n in range(1, 25)]
    for image, classes, _ in (split[row] for split in source for row in range(len(split))):
        for label_id, expected in CLASS_OF_ID.items():
            assert torch.equal((image.movedim(0, -1) == torch.tensor(colour(label_id))).all(-1), classes == expected)

    val, test = (data.shifted(split)["cityscapes"] for split in source[1:])
    assert (test[0][0].shape, test[0][1].shape) == ((3, 36, 72), (72, 144))
    cities = [{name.split("_")[0] for name in names(split)} for split in (data._pool, val, test)]
    assert (list(map(len, cities)), len(set.union(*cities)), cities[2]) == ([2, 1, 1], 4, {"lindau"})
    first, second = (next(iter(data.target_dataloader())) for _ in range(2))
    assert len(first) == 1
    assert torch.equal(first[0], second[0])


def test_labels_of_another_kind_and_missing_files_are_named():
    with pytest.raises(PMHError, match=r"(?s)streets does not exist.*gtFine"):
        streets()
    write_streets("streets")
    labels = next(Path("streets/cityscapes/gtFine/val").rglob("*00000_*labelIds.png"))
    for image, message in (
        (Image.new("RGB", (144, 72)), "is in colour"),
        (Image.new("L", (144, 72), 255), "holds the value 255.*training ids"),
    ):
        image.save(labels)
        with pytest.raises(PMHError, match=f"{labels.name} {message}"):
            streets()
    labels.unlink()
    with pytest.raises(PMHError, match=r"1 images have no labels, such as .*lindau_000000"):
        streets()
    with pytest.raises(PMHError, match="Did you mean 'motorcycle'"):
        Segmenter(rare_classes=("motorbike",))


def test_overlaps_are_scikit_learns_over_all_pixels_and_a_repeated_image_counts_once():
    truth = torch.tensor([0, 10, 12, 17, 255])[torch.randint(5, (3, 9, 9))]
    predicted = torch.where(torch.rand(3, 9, 9) < 0.6, truth % 255, torch.tensor([0, 12, 15])[torch.randint(3, (9, 9))])
    metric = Overlaps(("rider", "bus", "train"))
    for row in torch.tensor([0, 1, 2, 0]):
        metric.add_image(row, predicted[row], truth[row])
    iou = jaccard_score(truth[truth != 255], predicted[truth != 255], average=None)
    expected = dict(zip((f"iou_{name}" for name in ("road", "sky", "rider", "bus", "motorcycle")), iou, strict=True))
    assert metric.compute() == pytest.approx(expected | {"miou": np.mean(iou), "rare_miou": np.mean(iou[2:4])})


def test_two_processes_score_as_one_does():
    write_streets("streets", per_city=3)
    model, data = Segmenter("test_resnet", pretrained=False, pyramid_width=8), streets(batch_size=2)
    assert samples.scores_of_two_processes(model, data) == pytest.approx(
        samples.scores(model, data), abs=1e-3, nan_ok=True
    )
    assert samples.predictions(model, data)[0].shape == (2, 36, 64)


def test_a_study_learns_and_runs_the_control_arms_at_three_layers():
    write_streets("streets")
    options = "--trainer.max_epochs 6 --trainer.limit_val_batches 0 --model.learning_rate 0.03"
    options += " --pmh.nuisance.rank 2 --pmh.nuisance.rows 8"
    runs = studied("segmentation", f"{TINY} {options} --pmh.nuisance.refresh 9", ("erm", "matched", "signal"))
    assert runs["matched"]["clean"] > 0.4
    assert runs["erm"]["clean"] > 0.2  # it ends at 0.37 or less on four seeds, and one class everywhere scores 0.06
    assert runs["erm"]["shifted"] == runs["erm"]["shifted/cityscapes"]
    assert len({metrics["drift"] for metrics in runs.values()}) == 3
