from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from pmh_lightning.cli import main
from pmh_lightning.errors import DataWarning, PMHError
from pmh_lightning.study import StudyResult

pytest.importorskip("timm")
from PIL import Image

from pmh_lightning.domains.images.data import FolderData
from pmh_lightning.domains.images.network import ImageClassifier

pytestmark = pytest.mark.filterwarnings("ignore::pmh_lightning.errors.DataWarning")


def write(root, rows, folder=lambda name: name, brightness=0, suffix="png"):
    digits = load_digits(n_class=3)
    for row in rows:
        (parent := Path(root, folder(["zero", "one", "two"][digits.target[row]]))).mkdir(parents=True, exist_ok=True)
        Image.fromarray((digits.images[row] * 10 + brightness).astype(np.uint8)).save(parent / f"{row}.{suffix}")


def read(**options):
    (data := FolderData("source", "field", size=8, **options)).setup("fit")
    return data


def test_a_study_runs_from_two_folders_with_a_timm_backbone():
    write("source", range(45))
    write("field", range(45, 85), str.upper, brightness=90, suffix="BMP")
    model = ["--backbone", "test_resnet", "--model.pretrained", "false", "--data.size", "16"]
    arms = ["--arms", "erm", "matched", "--seeds", "1", "--trainer.max_epochs", "1"]
    main(["study", "source", "field", "--out", "out", *model, *arms])
    result = StudyResult.load("out")
    assert not result.is_simulated
    trained = ImageClassifier.load_from_checkpoint("out/runs/erm-0/last.ckpt").eval()
    assert trained.hparams.classes == ["one", "two", "zero"]
    (data := FolderData("source", "field", size=16)).setup("test")
    x, y, _ = next(iter(data.test_dataloader()["deployment"]))
    assert result.values("shifted")["erm"][0] == pytest.approx((trained(x / 255).argmax(1) == y).double().mean().item())


def test_a_default_study_adapts_beside_its_rivals_and_its_export_trains_again(capsys):
    write("source", range(60))
    write("field", range(60, 100), lambda name: "", brightness=90)
    model = ["--backbone", "test_resnet", "--model.pretrained", "false", "--data.size", "16"]
    main(["study", "source", "field", "--out", "out", *model, "--seeds", "1", "--trainer.max_epochs", "2"])
    result = StudyResult.load("out")
    adapting = {"augment", "matched", "self_training", "batch_norm"}
    assert set(result.arms) == {"erm", "trivial_augment", "constant", *adapting}
    assert {arm for arm, record in result.records.items() if record.adapts} == adapting
    assert "to train and score 6 runs" in capsys.readouterr().out
    assert result.values("commonest_answer")["constant"] == {0: 1}
    assert result.values("agreement/arms")["constant"] == {0: 0}
    for arm in ("matched", "trivial_augment"):
        main(["export", "out", "--out", arm, "--arm", arm])
        main(["fit", f"{arm}/config.yaml", "--trainer.default_root_dir", f"{arm}/again"])
        again, stored = (
            torch.load(path, weights_only=True)["state_dict"]
            for path in (next(Path(arm, "again").rglob("*.ckpt")), f"out/runs/{arm}-0/last.ckpt")
        )
        torch.testing.assert_close(again, stored)


def test_pairs_of_images_are_the_nuisance_in_place_of_adapting():
    write("source", range(45))
    write("field", range(45, 65), brightness=90)
    write("first", range(100, 130), lambda name: "")
    write("second", range(100, 130), lambda name: "", brightness=90)
    model = ["--backbone", "test_resnet", "--model.pretrained", "false", "--data.size", "16"]
    arms = ["--arms", "matched", "projection", "--seeds", "1", "--trainer.max_epochs", "1"]
    main(["study", "source", "field", "--pairs", "first", "second", "--out", "out", *model, *arms])
    result = StudyResult.load("out")
    assert (result.settings["estimated_from"], result.records["matched"].adapts) == ("pairs", False)


@pytest.mark.parametrize(
    ("options", "kinds"), [({}, range(5, 51)), ({"crops": False}, [2]), ({"crops": False, "flips": False}, [1])]
)
def test_only_the_images_that_are_trained_on_are_cropped_and_flipped(options, kinds):
    write("source", range(45))
    write("field", range(45, 85))
    data = read(**options)
    seen = [
        len({part[0][0].numpy().tobytes() for _ in range(50)}) for part in (data.train_set, data.val_set, data.test_set)
    ]
    assert seen[0] in kinds
    assert seen[1:] == [1, 1]


@pytest.mark.parametrize("folder", [lambda name: "", lambda name: "camera 2/monday"])
def test_images_that_are_in_no_classs_folder_have_no_labels(folder):
    write("source", range(45))
    write("field", range(45, 65), folder)
    Path("field/notes.txt").touch()
    with pytest.warns(DataWarning) as caught:
        data = read()
    assert (len(data.target_set), data.shifted(data.test_set)) == (20, {})
    assert all(any(words in str(w.message) for w in caught) for words in ("accuracy there is unknown", "'.txt'"))


def test_a_photograph_is_turned_upright():
    write("source", range(45))
    write("field", range(45, 65), lambda name: "")
    upright = read().predict_dataloader().dataset[0][0]
    with Image.open("field/45.png") as image:
        (exif := Image.Exif())[0x0112] = 6
        image.rotate(90).save("field/45.png", exif=exif)
    assert torch.equal(read().predict_dataloader().dataset[0][0], upright)


@pytest.mark.parametrize(
    ("folder", "damage", "message"),
    [
        (lambda name: "", False, "needs a folder for each class, but its images are in no folder"),
        (lambda name: f"{'train' if name == 'one' else 'val'}/{name}", False, "its images are in 'train', 'val'"),
        (lambda name: name, True, r"50\.png is not a whole image"),
    ],
)
def test_mistakes_are_named(folder, damage, message):
    write("source", range(45), folder)
    write("field", range(45, 65), lambda name: "")
    if damage:
        Path("field/50.png").write_bytes(Path("field/50.png").read_bytes()[:60])
    with pytest.raises(PMHError, match=message):
        read()
