import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("torchvision")

from PIL import Image
from pmh_tasks.stl10 import files
from pmh_tasks.stl10.data import STL10Data
from pmh_tasks.stl10.shifts import rotation
from torchvision.datasets import STL10

from pmh_lightning.adapters import Adapter, Comparison
from pmh_lightning.cli import main
from pmh_lightning.errors import PMHError
from tests.tasks import test_cifar10

ROOT = Path(__file__).parents[2]
REAL = Path(os.environ.get("PMH_DATA", ROOT.parent / "shared" / "data")).resolve() / "cifar10"
SMALL_ENCODER = """\
encoder:
  class_path: torch.nn.Conv2d
  init_args: {in_channels: 3, out_channels: 6, kernel_size: 8, stride: 8}
"""


def write_stl10(root="data"):
    folder, random = Path(root, "stl10_binary"), np.random.default_rng(0)
    folder.mkdir(parents=True)
    for split, count in (("train", 20), ("test", 6), ("unlabeled", 4)):
        random.integers(256, size=(count, 3 * 96 * 96), dtype=np.uint8).tofile(folder / f"{split}_X.bin")
        if split != "unlabeled":
            (np.arange(count, dtype=np.uint8) % 10 + 1).tofile(folder / f"{split}_y.bin")
    return folder


def write_folders(root, classes=("cat", "train"), count=10):
    """An image's red says which class it is, and its green which image."""
    for label, name in enumerate(classes):
        Path(root, name).mkdir(parents=True)
        Path(root, name, "Thumbs.db").touch()
        for row in range(count):
            Image.new("RGB", (9 + row, 12), (255 * label, 20 * row, 0)).save(Path(root, name, f"{row}.PNG"))


def loaded(root="data", **options):
    data = STL10Data(str(root), **options)
    data.prepare_data()
    data.setup("fit")
    return data


def whole(dataset):
    return [torch.stack(column) for column in zip(*(dataset[row] for row in range(len(dataset))), strict=True)]


def test_the_binary_files_are_read_as_torchvision_reads_them(monkeypatch):
    write_stl10()
    monkeypatch.setattr(STL10, "_check_integrity", lambda self: True)
    found = (*files.read(Path("data"), 224), files.read_unlabelled(Path("data")))
    for images, split in zip(found, ("train", "test", "unlabeled"), strict=True):
        expected = STL10("data", split)
        assert np.array_equal(torch.stack([images.read(row) for row in range(len(expected))]), expected.data)
        assert images.labels.tolist() == expected.labels.astype(int).tolist()


def test_the_splits_are_apart_and_a_subset_is_the_start_of_the_whole():
    shutil.make_archive("packed/stl10_binary", "gztar", write_stl10().parent)
    data, reduced = loaded("packed", unlabelled_images=3), loaded(train_images=5)
    images, labels = whole(data.train_set)
    assert (labels[18:].tolist(), float(images.min()), float(images.max())) == ([-1] * 3, 0, 1)
    assert len(torch.cat([images, whole(data.val_set)[0]]).mean((2, 3)).unique(dim=0)) == 23
    assert torch.equal(next(iter(reduced.train_dataloader()))[0], images[:5])


def test_cifar10_is_read_in_its_place():
    test_cifar10.write("data")
    images, labels = whole(loaded().test_set)
    expected = zip(map(bytes, test_cifar10.PIXELS[-1]), test_cifar10.LABELS[-1], strict=True)
    found = zip((x.mul(255).round().byte().numpy().tobytes() for x in images), labels.tolist(), strict=True)
    assert set(found) == set(expected)


@pytest.mark.parametrize("splits", [[""], ["Train"], ["wrapped/train", "wrapped/Test"], ["train", "valid"]])
def test_a_folder_for_each_class_is_read_with_or_without_splits(splits):
    for split in splits:
        write_folders(Path("data", split), ("cat", "train") if split == splits[0] else ("Cat", "Train"))
    data = loaded(side=8)
    parts = [whole(part) for part in (data.train_set, data.val_set, data.test_set)]
    assert [len(labels) for _, labels in parts] == ([16 - 2, 2, 4] if len(splits) == 1 else [18, 2, 20])
    images, labels = map(torch.cat, zip(*parts, strict=True))
    assert images.shape[1:] == (3, 8, 8)
    assert images[:, 0, 0, 0].tolist() == labels.tolist()
    assert len(images.unique(dim=0)) == 20


@pytest.mark.parametrize(("root", "tested"), [("data/test", 2), ("data", 10)])
def test_images_without_class_folders_have_no_labels(root, tested):
    write_folders("data", ("train", "test"))
    data = loaded(root, side=8)
    assert whole(data.test_set)[1].tolist() == [-1] * tested
    assert set(whole(data.train_set)[1].tolist()) == {-1}


def test_bad_data_is_named():
    with pytest.raises(PMHError, match=r"(?s)does not exist.*train_X\.bin"):
        loaded()
    folder = write_stl10()
    with pytest.raises(PMHError, match=r"`train_images`: got 19, .* at most 18"):
        loaded(train_images=19)
    (folder / "test_y.bin").write_bytes(bytes(6))
    with pytest.raises(PMHError, match="a label from 1 to 10"):
        loaded()
    (folder / "train_X.bin").write_bytes(bytes(100))
    with pytest.raises(PMHError, match="does not hold whole images"):
        loaded()
    write_folders("folders/train")
    write_folders("folders/test", ("cat", "dog"))
    with pytest.raises(PMHError, match="has the class 'dog'"):
        loaded("folders")


def test_the_manuals_snippet_gives_an_adapted_model(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    snippet = re.search(r"```python\n(.*?)```", (ROOT / "docs/adapters.md").read_text(encoding="utf-8"), re.S)[1]
    images, encoder = torch.rand(12, 3, 8, 8), torch.nn.Conv2d(3, 6, 8)
    batches = [(images, torch.arange(12) % 2)]
    names = {"encoder": encoder, "head": torch.nn.Linear(6, 2), "train_loader": batches, "val_loader": batches}
    exec(snippet, names)
    torch.testing.assert_close(names["model"](images), names["adapter"](encoder(images).flatten(1)))
    assert list(Path(".cache/pmh-lightning/features").iterdir())


def test_each_image_is_turned_by_an_angle_of_its_own():
    x = torch.zeros(40, 3, 9, 9)
    x[..., 4, 7] = 1
    spots = (x + rotation().sample(x))[:, 0].flatten(1).argmax(1)
    assert {(bool(spot // 9 > 4), bool(spot % 9 > 4)) for spot in spots} == {(a, b) for a in (0, 1) for b in (0, 1)}


def adapt(*arguments, root="data"):
    """The built-in config, with an encoder that needs no download."""
    config = (ROOT / "configs/stl10.yaml").read_text()
    Path("small.yaml").write_text(re.sub(r"(?s)encoder:.*?\n(?=data:)", SMALL_ENCODER, config))
    main(["adapt", "small.yaml", "--out=out", "--cache=cache", f"--data.root={root}", "--adapter.epochs=2", *arguments])


def test_the_command_fits_an_adapter_for_each_nuisance_and_its_saved_config_repeats_it(capsys):
    write_folders("data")
    head = "{class_path: torch.nn.Linear, init_args: {in_features: 6, out_features: 2}}"
    adapt("--data.side=16", "--head", head)
    assert len(re.findall(r"(?:distortion|head clean) +[\d.]+ +[\d.]+", capsys.readouterr().out)) == 4
    cached = set(Path("cache").glob("*/*"))
    main(["adapt", "out/noise/config.yaml", "--out=again", "--only=Noise"])
    first, again, other = (
        Adapter.load(f"{folder}/markov_wasserstein.safetensors").linear.weight
        for folder in ("out/noise", "again/noise", "out/rotation")
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert set(Path("cache").glob("*/*")) == cached


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--methods", "linear,hisc"], "Did you mean 'hsic'"),
        (["--only", "nois"], "Did you mean 'noise'"),
        (["--adapter.width=2"], "keeps the encoder's width"),
        (["--study", "--seeds=0"], "`seeds`: got 0"),
        (["--seeds=3"], "Add `--study`"),
        (["--trainer.devics=1"], "devics"),
        (["--out=small.yaml"], "cannot be written"),
    ],
)
def test_a_mistake_is_named_before_the_data_is_read(arguments, message, capsys):
    with pytest.raises(SystemExit):
        adapt(*arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "advice"), [("fit stl10", "adapt stl10"), ("study stl10", "adapt stl10"), ("adapt digits", "fit")]
)
def test_the_wrong_command_says_in_a_line_which_is_right(command, advice, capsys):
    with pytest.raises(SystemExit):
        main(command.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert f"pmh {advice}" in line


def test_the_help_is_short(capsys):
    with pytest.raises(SystemExit):
        main(["adapt", "--help"])
    printed = capsys.readouterr().out
    assert "--adapter.epochs" in printed
    assert len(printed.splitlines()) < 150


@pytest.mark.skipif(not REAL.exists(), reason="set PMH_DATA to a folder that holds cifar10/")
def test_a_study_runs_on_real_images(capsys):
    sizes = [f"--data.{part}_images={count}" for part, count in (("train", 500), ("val", 100), ("test", 300))]
    adapt(*sizes, "--study", "--seeds=2", "--draws=1", "--only=rotation", "--methods=linear", root=REAL)
    result = Comparison.load("out/rotation/comparison.json")
    assert result.setup["rows"] == {"train": 500, "val": 100, "test": 300}
    assert result.means("clean")["none"].mean > 0.15  # of a random convolution's mean, against 0.1 by chance
    assert result.means("drift")["linear"].mean < result.means("drift")["none"].mean
    assert str(result).splitlines()[-1] in capsys.readouterr().out
