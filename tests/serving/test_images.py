import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from pmh_lightning import load_model
from pmh_lightning.cli import main
from pmh_lightning.errors import PMHError

pytest.importorskip("timm")
import pandas as pd
from PIL import Image

from pmh_lightning.domains.images import files as images
from pmh_lightning.domains.images.data import FolderData
from pmh_lightning.domains.images.network import ImageClassifier
from tests.domains.test_folders import write

pytestmark = pytest.mark.filterwarnings("ignore::pmh_lightning.errors.DataWarning")


def test_an_export_of_images_predicts_each_file_as_its_checkpoint_does_without_the_source():
    write("source", range(30))
    write("field", range(45, 55), lambda name: "monday", brightness=90)
    model = [
        "--backbone",
        "test_resnet",
        "--model.pretrained",
        "false",
        "--data.size",
        "8",
        "--trainer.max_epochs",
        "1",
    ]
    main(["study", "source", "field", "--out", "study", "--arms", "erm", "--seeds", "1", *model])
    assert "A few images from each side" in Path("study/report.html").read_text()
    shutil.rmtree("source")
    main(["export", "study", "--out", "model"])
    main(["predict", "model", "field", "--out", "out.csv"])

    table, names = pd.read_csv("out.csv"), [f"monday/{row}.png" for row in range(45, 55)]
    pictures = [Image.open(Path("field", name)) for name in names]
    x = torch.tensor(np.stack(pictures))[:, None].expand(-1, 3, -1, -1) / 255
    expected = ImageClassifier.load_from_checkpoint("study/runs/erm-0/last.ckpt").eval()(x).softmax(1).detach()
    assert table.file.tolist() == names
    assert table.prediction.tolist() == [["one", "two", "zero"][number] for number in expected.argmax(1)]
    np.testing.assert_allclose(table.iloc[:, 2:], expected, atol=1e-6)
    np.testing.assert_allclose(load_model("model").predict(pictures[3]).iloc[:, 2:], expected[3:4], atol=1e-6)


def test_paired_images_are_matched_by_name_and_copies_stay_in_one_split():
    write("source", range(45))
    for path in list(Path("source").rglob("*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    write("field", range(45, 55))
    write("first", range(60, 66), lambda name: "")
    write("second", range(62, 70), lambda name: "", brightness=20, suffix="bmp")
    (data := FolderData("source", "field", size=8, pairs=["first", "second"])).setup("fit")
    first, second = (torch.stack([row[0] for row in side]) for side in (data.source_pairs, data.deployment_pairs))
    assert len(first) == 4
    assert (second - first).unique().tolist() == [20]
    trained, tested = ({row[0].numpy().tobytes() for row in rows} for rows in (data.train_set, data.test_set))
    assert tested
    assert not trained & tested


def test_our_limit_on_pixels_takes_the_place_of_pillows(monkeypatch):
    Image.new("L", (30, 20)).save("photo.jpg")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert images.read_image("photo.jpg").size == (30, 20)
    assert Image.MAX_IMAGE_PIXELS == 100
    monkeypatch.setattr(images, "MOST_PIXELS", 500)
    with pytest.raises(PMHError, match="has 30 × 20 pixels, and the limit is 500"):
        images.read_image("photo.jpg")
