import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("timm")
pytest.importorskip("pycocotools")

from PIL import Image
from pmh_tasks.coco_pose import files, heatmaps
from pmh_tasks.coco_pose.data import CocoPoseData
from pmh_tasks.coco_pose.model import PoseEstimator
from pmh_tasks.coco_pose.scores import PoseScores
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from pmh_lightning.errors import PMHError
from pmh_lightning.study import StudyResult
from tests.tasks import image_samples as samples
from tests.tasks.image_samples import loaded, names, write_coco
from tests.tasks.runs import studied

VAL = "coco/annotations/person_keypoints_val2017.json"
TINY = f"{samples.TINY_RESNET} --model.upsampling_width 16 --data.root coco --data.height 64 --data.width 64"


def zipped(source, target):
    for name, folder in (("annotations_trainval2017", "annotations"), ("train2017",) * 2, ("val2017",) * 2):
        shutil.make_archive(f"{target}/{name}", "zip", source, folder)


@pytest.mark.parametrize("layout", ["publisher", "zips", "kaggle", "images beside labels"])
def test_each_layout_gives_the_people_with_a_pose_split_by_image(layout):
    write_coco("coco/coco2017" if layout == "kaggle" else "source" if layout == "zips" else "coco")
    if layout == "zips":
        zipped("source", "coco")
    elif layout == "images beside labels":
        for split in ("train2017", "val2017"):
            Path("coco/a_labels", split).mkdir(parents=True)
            shutil.move(f"coco/{split}", f"coco/images/{split}")
    data = loaded(CocoPoseData("coco", val_share=0.3))
    assert [len(part) for part in (data.train_set, data.val_set, data.test_set)] == [8, 4, 6]
    assert set(names(data.train_set)).isdisjoint(names(data.val_set))


def test_only_what_is_needed_is_downloaded_and_only_into_the_default_folder_unasked(monkeypatch):
    write_coco("source")
    zipped("source", "site")
    fetched = []

    def download(url, path):
        fetched.append(url.removeprefix("http://images.cocodataset.org/"))
        shutil.copy(Path("site", url.rpartition("/")[2]), path)

    monkeypatch.setattr(torch.hub, "download_url_to_file", download)
    with pytest.raises(PMHError, match=r"(?s)typo does not exist.*--data\.download true.*val2017/"):
        loaded(CocoPoseData("typo"))
    samples.scores(PoseEstimator("test_resnet", False, 4), CocoPoseData(height=32, width=32, shifts=[]))
    assert fetched == ["annotations/annotations_trainval2017.zip", "zips/val2017.zip"]
    assert len(loaded(CocoPoseData()).train_set) == 10
    assert fetched[2:] == ["zips/train2017.zip"]
    shutil.rmtree("site")
    with pytest.raises(PMHError, match="could not be downloaded"):
        loaded(CocoPoseData("chosen", download=True))


def test_damaged_and_missing_files_are_named():
    write_coco("coco")
    Path("coco/train2017/000000000002.jpg").unlink()
    with pytest.raises(PMHError, match=r"lacks 1 of the images.*000000000002\.jpg"):
        loaded(CocoPoseData("coco"))
    Path(VAL).write_text(Path(VAL).read_text()[:-50])
    with pytest.raises(PMHError, match=r"person_keypoints_val2017\.json is not a whole file"):
        loaded(CocoPoseData("coco"))


def test_keypoints_stay_on_their_marks_and_a_mirror_swaps_left_and_right():
    write_coco("coco")
    data = loaded(CocoPoseData("coco"))
    mirrored = 0
    for crop, keypoints, row in [data.train_set[index] for index in range(10) for _ in range(2)]:
        joints = keypoints[:, 2].nonzero().flatten().tolist()
        seen = np.array([crop[:, int(keypoints[joint, 1]), int(keypoints[joint, 0])] for joint in joints])
        swapped = [joint and (joint + 1 if joint % 2 else joint - 1) for joint in joints]
        as_is, as_swapped = (np.abs(seen - list(map(samples.colour, js))).max() < 30 for js in (joints, swapped))
        source = data.train_set.people.keypoints[row, joints if as_is else swapped]
        mapping = np.linalg.lstsq(np.column_stack([source[:, :2], np.ones(len(joints))]), keypoints[joints, :2])[0]
        assert (as_swapped, as_is) == (np.linalg.det(mapping[:2]) < 0, np.linalg.det(mapping[:2]) > 0)
        mirrored += as_swapped
    assert 0 < mirrored < 20


def test_without_jitter_a_training_crop_is_only_mirrored():
    write_coco("coco")
    still, jittered = (loaded(CocoPoseData("coco", jitter=jitter)).train_set for jitter in (0, 1))
    upright = type(still)(still.people, 256, 192)[0][1]

    def heights(keypoints):
        return keypoints[:, 1].sort().values

    for _ in range(4):
        torch.testing.assert_close(heights(still[0][1]), heights(upright))
    assert not torch.allclose(heights(jittered[0][1]), heights(upright))
    with pytest.raises(PMHError, match="jitter"):
        CocoPoseData("coco", jitter=2)


def test_a_pixel_comes_back_from_the_crop_and_its_heatmap_where_it_was():
    write_coco("coco")
    crops = loaded(CocoPoseData("coco"), "test").test_set
    _, keypoints, row = crops[1]
    truth = torch.from_numpy(crops.people.keypoints[row])
    found = crops.in_image(torch.tensor([row]), heatmaps.locate(heatmaps.draw(keypoints[None, :, :2], 64, 48)))[0]
    torch.testing.assert_close(found[truth[:, 2] > 0, :2], truth[truth[:, 2] > 0, :2], atol=1e-3, rtol=0)

    joint = int(truth[:, 2].argmax())
    image = Image.new("L", (200, 120))
    image.putpixel(truth[joint, :2].int().tolist(), 255)
    image.save(crops.path(1), "PNG")
    weights = crops[1][0][0].float()
    centre = [
        (weights.sum(axis) * (torch.arange(side) + 0.5)).sum() / weights.sum() for axis, side in enumerate((192, 256))
    ]
    assert centre == pytest.approx(keypoints[joint, :2].tolist(), abs=0.1)


@pytest.mark.parametrize("error", [2.0, 5.0])
def test_scores_are_those_of_pycocotools_on_the_original_file(error):
    write_coco("coco", val=12)
    people = files.read(Path("coco"), "val2017")
    rows = people.with_a_pose()
    found = torch.from_numpy(people.keypoints[rows])
    found[..., :2] += error * torch.rand(len(rows), 1, 1) * torch.randn(len(rows), 17, 2)
    found[::5, :, :2] = torch.tensor([170.0, 110.0])  # in the crowd, where an answer is neither right nor wrong
    found[..., 2] = 0.3 + torch.rand(len(rows), 1)
    metric = PoseScores(people)
    metric.update(torch.from_numpy(rows), found)

    truth = COCO(VAL)
    posed = sorted((a for a in truth.anns.values() if a["num_keypoints"]), key=lambda annotation: annotation["id"])
    answers = [
        {"image_id": a["image_id"], "category_id": 1, "keypoints": k.flatten().tolist(), "score": float(k[0, 2])}
        for a, k in zip(posed, found, strict=True)
    ]
    similarities, hits = [], []
    for annotation, answer in zip(posed, json.loads(json.dumps(answers)), strict=True):
        alone = COCOeval(truth, truth.loadRes([answer]), "keypoints")
        alone._prepare()
        place = truth.getAnnIds(annotation["image_id"]).index(annotation["id"])
        similarities.append(alone.computeOks(annotation["image_id"], 1)[0, place])
        for (x, y, labelled), (u, v, _) in zip(
            *np.reshape([annotation["keypoints"], answer["keypoints"]], (2, 17, 3)), strict=True
        ):
            hits += [np.hypot(x - u, y - v) <= 0.05 * max(annotation["bbox"][2:])] if labelled else []
    evaluation = COCOeval(truth, truth.loadRes(answers), "keypoints")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert 0.3 < evaluation.stats[0] < 0.99
    assert metric.compute() == pytest.approx(
        {"pck": np.mean(hits), "oks": np.mean(similarities), "ap": evaluation.stats[0]}
    )


def test_hrnet_w32_has_the_published_size():
    with torch.device("meta"):
        assert round(sum(p.numel() for p in PoseEstimator(pretrained=False).parameters()) / 1e6, 1) == 28.5


def test_hrnet_trains_on_two_processes_which_score_as_one_does():
    write_coco("coco")
    content = json.loads(Path(VAL).read_text())
    Path(VAL).write_text(json.dumps(content | {"annotations": content["annotations"][:-1]}))  # an odd count
    model = PoseEstimator("hrnet_w18_small", pretrained=False)
    data = CocoPoseData("coco", batch_size=2, height=64, width=32, shifts=["occlusion_0.3"])
    assert samples.scores_of_two_processes(model, data) == pytest.approx(samples.scores(model, data), abs=1e-5)
    first = samples.predictions(model, data)[0]
    assert (first["image_id"].tolist(), first["keypoints"].shape) == ([10_000, 10_001], (2, 17, 3))


def test_the_built_in_config_learns_and_is_tested_under_every_shift(capsys):
    write_coco("coco", 24)
    options = (
        "--data.batch_size 8 --trainer.max_epochs 12 --trainer.check_val_every_n_epoch 12 --model.learning_rate 0.02"
    )
    found = samples.fit_and_test("coco_pose", f"{TINY} {options}", capsys)
    assert found["test/oks"] > 0.2
    assert sum(name.startswith("test/pck/") for name in found) == 6


def test_a_study_runs_the_control_arms():
    write_coco("coco")
    options = "--data.shifts [occlusion_0.3] --trainer.max_epochs 1 --out out --seeds 1 --arms matched wrong signal"
    samples.pmh("study", "coco_pose", f"{TINY} {options}")
    assert len({run.metrics["drift"] for run in StudyResult.load("out").runs}) == 3


def test_a_study_estimates_the_occlusions_directions():
    write_coco("coco")
    options = "--data.shifts [occlusion_0.3] --data.num_workers 0 --trainer.max_epochs 1 --pmh.nuisance.rank 2"
    runs = studied("coco_pose_occlusion", f"{TINY} {options}", ("matched", "wrong"))
    assert runs["matched"]["drift"] != runs["wrong"]["drift"]
    assert StudyResult.load("out").preflight["eigengap"].value > 1
