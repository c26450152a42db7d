import pickle
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("torchvision")

from pmh_tasks.cifar10 import data as cifar_data
from pmh_tasks.cifar10 import files
from pmh_tasks.cifar10.data import CIFAR10Data
from pmh_tasks.cifar10.model import ResNet18
from pmh_tasks.cifar10.vit import SmallViT
from pmh_tasks.common.archives import extract
from sklearn.metrics import accuracy_score

from pmh_lightning.cli import main
from pmh_lightning.errors import PMHError
from pmh_lightning.study import StudyResult
from tests.tasks.runs import REAL_DATA, TWO_PROCESSES, checkpoint, logged_by, studied

REAL = REAL_DATA / "cifar10"
SMALL_VIT = "--data.root=. --data.batch_size=8 --model.patch=16 --model.width=6 --model.depth=1 --trainer.max_epochs=1"
PIXELS = np.random.default_rng(0).integers(256, size=(6, 10, 3072), dtype=np.uint8)
LABELS = np.random.default_rng(1).integers(10, size=(6, 10), dtype=np.uint8)


def write(root, layout="bin"):
    folder = Path(root, f"cifar-10-batches-{layout}")
    folder.mkdir(parents=True)
    for name, pixels, labels in zip(
        [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], PIXELS, LABELS, strict=True
    ):
        if layout == "bin":
            (folder / f"{name}.bin").write_bytes(np.column_stack([labels, pixels]).tobytes())
        else:
            (folder / name).write_bytes(pickle.dumps({"data": pixels, "labels": labels.tolist()}, protocol=2))
    return folder


def loaded(root, **options):
    data = CIFAR10Data(str(root), **options)
    data.prepare_data()
    data.setup("fit")
    return data


@pytest.mark.parametrize(("layout", "archive"), [("bin", "cifar-10-binary.tar.gz"), ("py", "cifar-10-python.tar.gz")])
@pytest.mark.parametrize("given", ["parent", "folder", "archive's folder", "archive"])
def test_both_layouts_are_read_packed_or_not(layout, archive, given):
    folder = write("my data", layout)
    Path("packed").mkdir()
    with tarfile.open(Path("packed", archive), "w:gz") as packed:
        packed.add(folder, folder.name)
    roots = {
        "parent": folder.parent,
        "folder": folder,
        "archive's folder": Path("packed"),
        "archive": Path("packed", archive),
    }
    (train, train_labels), (test, test_labels) = files.read(files.find(roots[given]))
    assert np.array_equal(torch.cat([train, test]), PIXELS.reshape(60, 3, 32, 32))
    assert np.array_equal(torch.cat([train_labels, test_labels]), LABELS.flatten())


def test_validation_comes_out_of_the_training_set_and_training_images_are_cropped_and_flipped():
    data = loaded(write("."))
    assert [len(part) for part in (data.train_set, data.val_set, data.test_set)] == [45, 5, 10]
    padded = np.pad(PIXELS[:5].reshape(50, 3, 32, 32), [(0, 0), (0, 0), (4, 4), (4, 4)])
    crops = {
        padded[row, :, top : top + 32, left : left + 32][..., ::flip].tobytes(): (row, top, left, flip)
        for row in range(50) for top in range(9) for left in range(9) for flip in (1, -1)
    }  # fmt: skip
    drawn = np.array([crops[image.numpy().tobytes()] for _ in range(4) for image, _ in data.train_set])
    assert [len(set(column)) for column in drawn.T] == [45, 9, 9, 2]
    assert {crops[image.numpy().tobytes()][0] for image, _ in data.val_set}.isdisjoint(drawn[:, 0])


def test_damaged_missing_and_foreign_files_are_named():
    folder = write("bin")
    (folder / "data_batch_2.bin").write_bytes(b"\0" * 5000)
    with pytest.raises(PMHError, match=r"data_batch_2\.bin is not a whole"):
        loaded(folder)
    (folder / "data_batch_2.bin").unlink()
    with pytest.raises(PMHError, match="lacks data_batch_2"):
        loaded(folder)
    folder = write("py", "py")
    (folder / "test_batch").write_bytes(pickle.dumps({"data": Path("a")}))
    with pytest.raises(PMHError, match="refers to pathlib"):
        loaded(folder)
    Path("cifar-10-binary.tar.gz").write_text("an error page")
    with pytest.raises(PMHError, match="not a whole tar archive"):
        loaded(".")


def test_only_the_default_folder_is_downloaded_into_unasked(monkeypatch):
    monkeypatch.setattr(cifar_data, "CIFAR10", lambda root, download: write(root, "py"))
    assert len(loaded("data/cifar10").test_set) == 10
    with pytest.raises(PMHError, match=r"typo does not exist.*--data\.download true"):
        loaded("typo")
    assert len(loaded("chosen", download=True).test_set) == 10


def test_the_standard_width_has_the_parameters_of_torchvisions_resnet18_but_for_its_stem():
    from torchvision.models import resnet18

    ours, theirs = (sum(p.numel() for p in model.parameters()) for model in (ResNet18(), resnet18(num_classes=10)))
    assert theirs - ours == 64 * 3 * (7 * 7 - 3 * 3)


def test_each_noise_level_is_in_pixel_units_and_clamped():
    grey_and_black = torch.utils.data.TensorDataset(
        torch.tensor([128, 0]).byte().view(2, 1, 1, 1).expand(2, 3, 32, 32), torch.zeros(2)
    )
    shifts = CIFAR10Data().shifted(grey_and_black)
    assert list(shifts) == ["noise_0.05", "noise_0.1", "noise_0.15", "noise_0.2"]
    for name, images in shifts.items():
        assert (images[0][0] / 255).std() == pytest.approx(float(name.removeprefix("noise_")), rel=0.04)
        assert (images[1][0] == 0).float().mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    ("task", "kind", "options"),
    [
        (
            "cifar10",
            ResNet18,
            "--data.root=. --data.batch_size=8 --model.width=8 --model.stem_stride=2 --trainer.max_epochs=1",
        ),
        ("cifar10_vit", SmallViT, f"{SMALL_VIT} {TWO_PROCESSES}"),
    ],
    ids=["resnet", "vit"],
)
def test_it_trains_and_its_accuracy_by_noise_level_is_scikit_learns(task, kind, options):
    data = loaded(write("."))
    assert logged_by("fit", task, options)["pmh/penalty"] > 0
    logged = logged_by("test", task, f"{options} --ckpt_path={checkpoint()}")
    model = kind.load_from_checkpoint(checkpoint()).eval()
    for name, batches in data.test_dataloader().items():
        images, labels = data.on_after_batch_transfer(next(iter(batches)), 0)
        key = "test/accuracy" if name == "clean" else f"test/accuracy/{name}"
        assert logged[key] == pytest.approx(accuracy_score(labels, model(images).argmax(1)))
        assert logged[f"test/tdi/{name}"] > 0
        if task == "cifar10_vit" and name == "clean":
            squares = [torch.autograd.functional.jacobian(model, image[None]).square().sum() for image in images]
            assert logged["test/jacobian_norm"] == pytest.approx(torch.stack(squares).mean().sqrt().item(), rel=1e-4)


def test_a_study_of_the_vit_reports_each_noise_level_and_the_geometry():
    write(".")
    runs = studied("cifar10_vit", SMALL_VIT, arms=("erm", "matched"))
    assert {"shifted/noise_0.2", "tdi", "layout_tdi"} <= set(runs["matched"])
    assert runs["matched"]["drift"] != runs["erm"]["drift"]


@pytest.mark.skipif(not REAL.exists(), reason="set PMH_DATA to a folder that holds cifar10/")
def test_the_real_images_are_normalised_and_a_reduced_study_learns_from_them():
    root = REAL
    if (source := files.find(REAL)).is_file():  # unpacked once, since each run of a study would read it again
        extract(source, root := Path("unpacked"))
    data = loaded(root)
    images, labels = data.on_after_batch_transfer(data.test_set.tensors, 0)
    assert labels.bincount().tolist() == [1000] * 10
    assert images.mean((0, 2, 3)).abs().max() < 0.03
    assert (images.std((0, 2, 3)) - 1).abs().max() < 0.03
    reduced = (
        "--model.width 8 --model.stem_stride 2 --data.train_images 3000 --data.batch_size 32 --trainer.max_epochs 1"
    )
    reduced += (
        " --trainer.limit_test_batches 20 --trainer.limit_val_batches 2 --trainer.devices 1 --arms matched --seeds 1"
    )
    main(["study", "cifar10", "--out", "out", "--data.root", str(root), *reduced.split()])
    assert StudyResult.load("out").runs[0].metrics["shifted"] > 0.18
