import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch

pytest.importorskip("timm")
pytest.importorskip("transformers")
pytest.importorskip("pyarrow")

import pyarrow.parquet
from pmh_tasks.imagenet.corrupted import ImageNetCData
from pmh_tasks.imagenet.data import ImageNetData
from pmh_tasks.imagenet.labels import synsets
from pmh_tasks.imagenet.model import PretrainedViT
from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

from pmh_lightning.errors import PMHError
from pmh_lightning.study import StudyResult
from tests.tasks import image_samples as samples
from tests.tasks.image_samples import imagenet_images, loaded, names, save, write_imagenet
from tests.tasks.runs import studied

TINY = "--model.network vit --model.frozen_blocks 1 --data.root net --data.size 32 --data.batch_size 6"


def write_vit(classes=1000):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    vit = ViTForImageClassification(ViTConfig(**sizes, image_size=32, num_labels=classes))
    vit.save_pretrained("vit")
    ViTImageProcessor(image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.4], do_resize=False).save_pretrained("vit")
    return vit.eval()


def pack(folder, kind="tar", inside="."):
    shutil.make_archive(str(folder), kind, folder if inside == "." else folder.parent, inside)
    shutil.rmtree(folder)


def write_publishers(root, packed=True):
    numbers, truth = {985: 1, 0: 2, 498: 3}, []  # the devkit numbers the classes in an order of its own
    for split, label, name, image in imagenet_images():
        save(image, Path(root, f"ILSVRC2012_img_{split}", synsets()[label] if split == "train" else "", name))
        truth += [f"{numbers[label]}\n"] * (split == "val")
    (devkit := Path(root, "ILSVRC2012_devkit_t12/data")).mkdir(parents=True)
    (devkit / "ILSVRC2012_validation_ground_truth.txt").write_text("".join(truth))
    fields = [(name, object) for name in ("ILSVRC2012_ID", "WNID", "words", "gloss", "num_children")]
    rows = [(number, synsets()[label], "", "", 0) for label, number in numbers.items()]
    scipy.io.savemat(devkit / "meta.mat", {"synsets": np.array(rows, fields)[:, None]})
    for folder in list(Path(root, "ILSVRC2012_img_train").iterdir()):
        pack(folder)
    if packed:
        pack(Path(root, "ILSVRC2012_img_train"))
        pack(Path(root, "ILSVRC2012_img_val"))
        pack(devkit.parent, "gztar", devkit.parent.name)


def write_kaggles(root):
    lines = []
    for split, label, name, image in imagenet_images():
        inner = Path("CLS-LOC", split, synsets()[label] if split == "train" else "", name)
        save(image, Path(root, "ILSVRC/Data", inner))
        Path(root, "ILSVRC/Annotations", inner.parent).mkdir(parents=True, exist_ok=True)
        Path(root, "ILSVRC/Annotations", inner).with_suffix(".xml").touch()
        lines += [f"{inner.stem},{synsets()[label]} 85 1 499 272 {synsets()[label]} 1 2 3 4 "] * (split == "val")
    Path(root, "LOC_val_solution.csv").write_text("\n".join(["ImageId,PredictionString", *lines[::-1]]))


def write_hugging_faces_archives(root):
    for number, (split, label, name, image) in enumerate(imagenet_images()):
        folder = f"train_images_{number % 2}" if split == "train" else "val_images"
        save(image, Path(root, "data", folder, name.replace(".", f"_{synsets()[label]}.")))
    for folder in list(Path(root, "data").iterdir()):
        pack(folder, "gztar")


def write_parquet(root, classes=1000):
    shards = {"train-00000-of-00002": [], "train-00001-of-00002": [], "validation-00000-of-00001": []}
    for number, (split, label, name, image) in enumerate(imagenet_images()):
        image.save(file := io.BytesIO(), "JPEG")
        row = {"image": {"bytes": file.getvalue(), "path": name}, "label": label}
        list(shards.values())[number % 2 if split == "train" else 2].append(row)
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": synsets()[:classes]}}}})}
    Path(root, "data").mkdir(parents=True)
    for name, rows in shards.items():
        table = pyarrow.Table.from_pylist(rows, metadata=metadata)
        pyarrow.parquet.write_table(table, Path(root, "data", f"{name}.parquet"))


LAYOUTS = {
    "folders": write_imagenet,
    "publisher": write_publishers,
    "publisher, unpacked once": lambda root: write_publishers(root, packed=False),
    "kaggle": write_kaggles,
    "hugging face archives": write_hugging_faces_archives,
    "hugging face parquet": write_parquet,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_each_image_its_class_also_after_a_subset_was_read(layout):
    LAYOUTS[layout]("net")
    assert len(loaded(ImageNetData("net", classes=1)).train_set) == 4
    if "publisher" in layout:
        assert len(list(Path("net/ILSVRC2012_img_train").glob("*/"))) == 1
    data = loaded(ImageNetData("net", size=8))
    for part, count in ((data.train_set, 4), (data.val_set, 1), (data.test_set, 3)):
        images, classes, _ = data.collate(list(part))
        assert classes.tolist() == [0] * count + [498] * count + [985] * count
        assert images[:, 0, 0, 0].tolist() == pytest.approx((classes // 4).tolist(), abs=3)


def test_unpacking_that_was_interrupted_goes_on():
    write_parquet("net")
    loaded(ImageNetData("net"))
    shutil.rmtree("net/data/train-00001-of-00002")
    assert len(loaded(ImageNetData("net")).train_set) == 12


def test_a_subset_is_the_same_for_every_seed_and_validation_comes_out_of_training():
    write_imagenet("net", classes=range(0, 1000, 100))

    def subset(seed):
        torch.manual_seed(seed)
        data = loaded(ImageNetData("net", classes=4, train_per_class=3, test_per_class=2))
        assert set(data.train_set.columns[0].tolist()) == set(data.test_set.columns[0].tolist())
        return [set(names(part)) for part in (data.train_set, data.val_set, data.test_set)]

    train, val, test = subset(0)
    assert subset(1) == [train, val, test]
    assert (len(train), len(val), len(train | val), len(test)) == (8, 4, 12, 8)


def test_data_that_cannot_be_labelled_is_explained():
    with pytest.raises(PMHError, match=r"(?s)net does not exist.*image-net\.org.*n01440764/"):
        loaded(ImageNetData("net"))
    write_kaggles("kaggle")
    table = Path("kaggle/LOC_val_solution.csv")
    table.write_text(table.read_text().rpartition("\n")[0])
    with pytest.raises(PMHError, match=r"ILSVRC2012_val_00000001\.JPEG has no class"):
        loaded(ImageNetData("kaggle"))
    table.unlink()
    with pytest.raises(PMHError, match="has no labels for its validation images"):
        loaded(ImageNetData("kaggle"))
    write_parquet("hundred", classes=100)
    with pytest.raises(PMHError, match="numbers 100 classes"):
        loaded(ImageNetData("hundred"))
    Path("hundred/data/validation-00000-of-00001.parquet").write_text("an error page")
    with pytest.raises(PMHError, match=r"00001\.parquet is not a whole"):
        loaded(ImageNetData("hundred"))
    write_imagenet("net")
    shutil.rmtree("net/train/n01440764")
    with pytest.raises(PMHError, match="no training images of 1 classes, such as n01440764"):
        loaded(ImageNetData("net"))
    Path("net/val/n01440764").rename("net/val/n99999999")
    with pytest.raises(PMHError, match="n99999999, which is not among the 1,000"):
        loaded(ImageNetData("net"))


def test_the_model_starts_as_the_pretrained_one_with_its_first_blocks_frozen():
    original, model = write_vit(), PretrainedViT("vit", frozen_blocks=1)
    images = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    inputs = ViTImageProcessor.from_pretrained("vit")(list(images), return_tensors="pt")
    torch.testing.assert_close(model(images / 255), original(**inputs).logits)
    block, norm, head = 4 * (16 * 16 + 16) + (2 * 16 * 32 + 32 + 16) + 4 * 16, 2 * 16, 17 * 1000
    assert sum(p.numel() for p in model.parameters() if p.requires_grad) == block + norm + head
    assert all(module.training for module in model.modules())
    write_vit(classes=10)
    with pytest.raises(PMHError, match="it is a vit with 10 classes"):
        PretrainedViT("vit")


def test_two_processes_score_as_one_does_and_a_test_needs_no_training_images():
    write_imagenet("net")  # nine test images, so DDP repeats one
    write_vit()
    model = PretrainedViT("vit", frozen_blocks=1, learning_rate=0.3)
    found = samples.scores_of_two_processes(model, ImageNetData("net", batch_size=4, size=32))
    shutil.rmtree("net/train")
    assert found == pytest.approx(samples.scores(model, ImageNetData("net", size=32)))
    data = ImageNetData("net", size=32)
    right = samples.predictions(model, data)[0] == data.test_set.columns[0]
    assert 0 < found["test/accuracy"] == pytest.approx(right.float().mean().item())


def test_the_built_in_config_learns_and_measures_tdi_under_each_noise(capsys):
    write_imagenet("net")
    write_vit()
    # After 16 epochs, plain training too is still at chance.
    found = samples.fit_and_test("imagenet", f"{TINY} --trainer.max_epochs 24 --model.learning_rate 0.015", capsys)
    assert found["test/accuracy"] > 0.6
    assert found["test/layout_tdi/noise_0.1"] > 0


def test_a_study_reports_tdi():
    write_imagenet("net")
    write_vit()
    samples.pmh("study", "imagenet", f"{TINY} --trainer.max_epochs 1 --out out --seeds 1 --arms erm matched signal")
    assert len({run.metrics["tdi"] for run in StudyResult.load("out").runs}) == 3


def test_a_truncated_training_image_is_named_in_one_line_from_a_worker(capsys):
    write_imagenet("net")
    write_vit()
    path = Path(loaded(ImageNetData("net")).train_set.path(0))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(SystemExit):
        samples.pmh("fit", "imagenet", f"{TINY} --data.num_workers 1")
    assert f"pmh: error: {path} is not a whole image" in capsys.readouterr().err


def write_corrupted():
    """Red still shows the class. Blue is the severity, and fog stays in its archive."""
    for corruption, severity in (("net/c/glass_blur", 1), ("net/c/glass_blur", 3), ("weather/fog", 3)):
        for _, label, name, image in (row for row in imagenet_images(size=(32, 32)) if row[0] == "val"):
            image.paste((*image.getpixel((0, 0))[:2], 60 * severity), (0, 0, 32, 32))
            save(image, Path(corruption, str(severity), synsets()[label], name))
    shutil.make_archive("net/weather", "tar", "weather")


def test_imagenet_c_shifts_the_same_test_images_and_names_what_is_missing():
    write_imagenet("net"), write_corrupted()
    subset = {"root": "net", "size": 32, "classes": 2, "test_per_class": 2}
    data = loaded(ImageNetCData(["glass_blur", "fog"], (3,), **subset))
    shifts = data.shifted(data.test_set)
    assert (list(shifts), data.shifted(data.val_set)) == (["glass_blur_3", "fog_3"], {})
    for copies in shifts.values():
        assert names(copies) == names(data.test_set)
        for image, label, _ in (copies[row] for row in range(4)):
            assert image[::2, 0, 0].tolist() == pytest.approx([int(label) // 4, 180], abs=3)
    with pytest.raises(PMHError, match=r"fog/1/n\d+ has 0 images"):
        loaded(ImageNetCData(["glass_blur", "fog"], **subset | {"severities": (1,)}))
    with pytest.raises(PMHError, match=r"has no gaussian_noise.*zenodo"):
        loaded(ImageNetCData(**subset))


def test_a_study_scores_imagenet_c():
    write_vit(), write_imagenet("net"), write_corrupted()
    options = "--data.corruptions [glass_blur] --data.severities [1,3] --data.num_workers 0 --trainer.max_epochs 1"
    runs = studied("imagenet_c", f"{TINY} {options}", ("erm", "matched"))
    assert [name for name in runs["erm"] if "shifted/" in name] == ["shifted/glass_blur_1", "shifted/glass_blur_3"]
    assert runs["erm"]["drift"] != runs["matched"]["drift"]
