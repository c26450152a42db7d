"""Time and memory of the four image tasks on generated indexes of their data sets' full sizes.

Every image is a hard link to a small one, so this measures listing, parsing, splitting and scoring, and not decoding.
"""

import argparse
import io
import json
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pmh_tasks.chestxray.data import ChestXrayData
from pmh_tasks.chestxray.files import FINDINGS
from pmh_tasks.chestxray.model import FindingsAUROC
from pmh_tasks.coco_pose.data import CocoPoseData
from pmh_tasks.coco_pose.scores import PoseScores
from pmh_tasks.imagenet.data import ImageNetData
from pmh_tasks.imagenet.labels import synsets
from pmh_tasks.imagenet.model import Top1
from pmh_tasks.market1501.data import Market1501Data
from pmh_tasks.market1501.scores import Search

_LINKS_TO_A_FILE = 1000  # file systems limit them


def _link_images(root: Path, names: Iterable[str]) -> None:
    Image.new("RGB", (64, 64)).save(image := io.BytesIO(), "JPEG")
    for number, name in enumerate(names):
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if number % _LINKS_TO_A_FILE == 0:
            (source := path).write_bytes(image.getvalue())
        else:
            path.hardlink_to(source)


def _write_coco(root: Path, scale: float) -> None:
    random = np.random.default_rng(0)
    (root / "annotations").mkdir()
    for split, *sizes in (("train2017", 118_287, 262_465), ("val2017", 5_000, 11_004)):
        count, people = (round(scale * size) for size in sizes)
        images = [{"id": number, "file_name": f"{number:012d}.jpg"} for number in range(count)]
        _link_images(root / split, (str(image["file_name"]) for image in images))
        outline = [random.uniform(0, 640, 64).round(2).tolist()]
        shared = {"segmentation": outline, "bbox": [0, 0, 60, 60], "area": 2000.0, "iscrowd": 0, "category_id": 1}
        keypoints = random.integers([60, 60, 3], size=(people, 17, 3)) * (random.random((people, 1, 1)) < 0.57)
        annotations = [
            shared | {"id": number, "image_id": number % (count // 2), "keypoints": points}
            for number, points in enumerate(keypoints.reshape(people, -1).tolist())
        ]
        content = json.dumps({"images": images, "annotations": annotations})
        (root / f"annotations/person_keypoints_{split}.json").write_text(content)


def _write_market(root: Path, scale: float) -> None:
    people = round(scale * 750)
    for part, count, odd in (("bounding_box_train", 12_936, 0), ("bounding_box_test", 19_732, 1), ("query", 3_368, 1)):
        numbers = range(round(scale * count))
        _link_images(root / part, (f"{2 * (n % people) + 2 + odd:04d}_c{n // people % 6}s1_{n}.jpg" for n in numbers))


def _write_chestxray(root: Path, scale: float) -> None:
    rows = [(f"{n // 4:08d}_{n % 4:03d}.png", FINDINGS[n % 14], n // 4) for n in range(round(scale * 112_120))]
    _link_images(root, (f"images_{n // 10_000:03d}/images/{row[0]}" for n, row in enumerate(rows)))
    lines = [f"{name},{finding},0,{patient},58,M,PA,2682,2749,0.143,0.143" for name, finding, patient in rows]
    header = "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,View Position,W,H,x,y"
    (root / "Data_Entry_2017.csv").write_text("\n".join([header, *lines]))
    (root / "test_list.txt").write_text("\n".join(row[0] for row in rows[: 4 * round(scale * 25_596 / 4)]))


def _write_imagenet(root: Path, scale: float) -> None:
    classes, images = synsets()[: round(scale * 1000)], root / "ILSVRC/Data/CLS-LOC"
    train = sorted((classes[n % len(classes)], n) for n in range(round(scale * 1_281_167)))
    _link_images(images / "train", (f"{synset}/{synset}_{n}.JPEG" for synset, n in train))
    val = {f"ILSVRC2012_val_{n:08d}": synset for n, synset in enumerate(classes * 50, start=1)}
    _link_images(images / "val", (f"{name}.JPEG" for name in val))
    lines = [f"{name},{synset} 1 2 3 4" for name, synset in val.items()]
    (root / "LOC_val_solution.csv").write_text("\n".join(["ImageId,PredictionString", *lines]))


def _score_coco(test: Any) -> None:
    rows, metric = test.people.with_a_pose(), PoseScores(test.people)
    metric.update(torch.tensor(rows), torch.tensor(test.people.keypoints[rows]) + torch.randn(len(rows), 17, 3))
    metric.compute()


def _score_market(test: Any) -> None:
    (metric := Search()).update(torch.arange(len(test)), torch.randn(len(test), 2048), *test.columns)
    metric.compute()


def _score_chestxray(test: Any) -> None:
    (metric := FindingsAUROC()).update(torch.arange(len(test)), torch.randn(len(test), 14), *test.columns)
    metric.compute()


def _score_imagenet(test: Any) -> None:
    (metric := Top1()).update(torch.arange(len(test)), torch.rand(len(test)).round())
    metric.compute()


TASKS: dict[str, tuple[Callable[[Path, float], None], Callable[[str], Any], Callable[[Any], None]]] = {
    "coco_pose": (_write_coco, CocoPoseData, _score_coco),
    "market1501": (_write_market, Market1501Data, _score_market),
    "chestxray": (_write_chestxray, ChestXrayData, _score_chestxray),
    "imagenet": (_write_imagenet, ImageNetData, _score_imagenet),
}


def _measure(task: str, root: str) -> str:
    _, make_data, score = TASKS[task]
    before, times = _megabytes("VmRSS"), [time.perf_counter()]
    for _ in os.walk(root):
        pass
    times.append(time.perf_counter())
    data = make_data(root)
    data.prepare_data()
    data.setup("fit")
    next(iter(data.train_dataloader()))
    times.append(time.perf_counter())
    score(data.test_set)
    walk, setup, scoring = np.diff([*times, time.perf_counter()])
    rows = " / ".join(f"{len(part):,}" for part in (data.train_set, data.val_set, data.test_set))
    return (
        f"| {task} | {rows} | {setup:.1f} | {setup / walk:.0f} | {scoring:.1f} | {_megabytes('VmHWM') - before:.0f} |"
    )


def _megabytes(field: str) -> float:
    """From Linux: the resident size now (VmRSS), or at its peak (VmHWM)."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.indexes", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--scale", type=float, default=1, help="of the full sizes")
    options = parser.parse_args(argv)
    print(
        "| task | training / validation / test rows | to the first batch, s | that / os.walk | scoring, s | peak, MB |"
    )
    print("|---" * 6 + "|")
    for task in options.tasks:
        with tempfile.TemporaryDirectory() as root:
            # Each in a new process, so that the peak is the task's own.
            for work in ((TASKS[task][0], Path(root), options.scale), (_measure, task, root)):
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                    row = process.submit(*work).result()
            print(row, flush=True)


if __name__ == "__main__":
    main()
