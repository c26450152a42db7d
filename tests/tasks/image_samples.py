"""Generated samples in the layouts of the four image data sets. The pixels show the targets, so a model can learn."""

import json
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("timm")
pytest.importorskip("pandas")

from lightning.pytorch import Trainer
from PIL import Image, ImageDraw
from pmh_tasks.chestxray.files import FINDINGS
from pmh_tasks.imagenet.labels import synsets

from pmh_lightning.cli import main
from tests.test_distributed import two_processes

TINY_RESNET = "--model.network test_resnet --model.pretrained false"
NIH_HEADER = (
    "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,View Position,"
    "OriginalImage[Width,Height],OriginalImagePixelSpacing[x,y],"
)


def colour(key):
    return tuple(np.random.default_rng(key).integers(40, 256, 3).tolist())


def save(image, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=95)


def loaded(data, stage="fit"):
    data.prepare_data()
    data.setup(stage)
    return data


def names(images):
    return [Path(images.path(row)).name for row in range(len(images))]


def pmh(command, task, options):
    quiet = "--data.num_workers 0 --trainer.devices 1 --trainer.enable_progress_bar false"
    main([command, task, *f"{quiet} {options}".split()])


def fit_and_test(task, options, capsys):
    """What ``pmh test`` prints for the checkpoint that ``pmh fit`` chose."""
    pmh("fit", task, f"{options} --trainer.enable_model_summary false")
    (checkpoint,) = Path("lightning_logs/version_0/checkpoints").iterdir()
    capsys.readouterr()
    main(["test", "lightning_logs/version_0/config.yaml", "--ckpt_path", str(checkpoint)])
    rows = [[cell.strip() for cell in line.split("│")[1:3]] for line in capsys.readouterr().out.splitlines()]
    return {row[0]: float(row[1]) for row in rows if row and row[0].startswith("test/")}


def scores(model, data, **options):
    options = {"accelerator": "cpu", "devices": 1, "logger": False, "enable_progress_bar": False} | options
    return Trainer(**options).test(model, data, verbose=False)[0]


def predictions(model, data):
    return Trainer(accelerator="cpu", devices=1, logger=False, enable_progress_bar=False).predict(model, data)


def scores_of_two_processes(model, data, **options):
    """After a step of training, in which DDP would refuse a parameter without a gradient."""
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    Trainer(max_steps=2, limit_val_batches=1, num_sanity_val_steps=0, **quiet, **two_processes()).fit(model, data)
    return scores(model, data, **two_processes(), **options)


def write_coco(root, train=6, val=3, scale=1):
    """Each image has two people with a pose, one without keypoints and a crowd. The last has nobody."""
    random = np.random.default_rng(0)
    for split, count, first in (("train2017", train, 1), ("val2017", val, 10_000)):
        images, annotations = [], []
        for image_id in range(first, first + count + 1):
            image = Image.new("RGB", (200 * scale, 120 * scale))
            boxes = [[4, 6, 70, 100], [100, 30, 90, 64], [80, 2, 12, 20], [150, 100, 45, 18]]
            for place, box in enumerate(scale * np.array(boxes) if image_id < first + count else []):
                keypoints = np.zeros((17, 3), int)
                if place < 2:
                    grid = np.stack([np.arange(17) % 4 / 4 + 0.1, np.arange(17) // 4 / 5 + 0.1], axis=1)
                    keypoints[:, :2] = box[:2] + box[2:] * (grid + random.uniform(-0.04, 0.04, (17, 2)))
                    keypoints[:, 2] = random.choice(3, 17, p=[0.2, 0.2, 0.6])
                    keypoints[keypoints[:, 2] == 0] = 0
                for joint, (x, y, labelled) in enumerate(keypoints.tolist()):
                    if labelled:
                        ImageDraw.Draw(image).rectangle((x - 3, y - 3, x + 3, y + 3), colour(joint))
                annotations.append(
                    {
                        "segmentation": {"counts": [1, 2], "size": [120, 200]}
                        if place == 3
                        else [[1.5, 2, 3, 4, 5, 6]],
                        "num_keypoints": int((keypoints[:, 2] > 0).sum()),
                        "area": 0.6 * float(box[2] * box[3]),
                        "iscrowd": int(place == 3),
                        "keypoints": keypoints.flatten().tolist(),
                        "image_id": image_id,
                        "bbox": box.tolist(),
                        "category_id": 1,
                        "id": 10 * image_id + place,
                    }
                )
            images.append({"id": image_id, "file_name": f"{image_id:012d}.jpg", "width": 200, "height": 120})
            save(image, Path(root, split, images[-1]["file_name"]))
        Path(root, "annotations").mkdir(exist_ok=True)
        content = {"info": {}, "images": images, "annotations": annotations[::-1], "categories": [{"id": 1}]}
        Path(root, f"annotations/person_keypoints_{split}.json").write_text(json.dumps(content))


def write_market(root, train=10, test=5):
    """Everyone is seen twice by each of two cameras. The gallery also has a junk box and two distractors."""
    random = np.random.default_rng(0)
    folder = Path(root, "Market-1501-v15.09.15")

    def sighting(part, person, camera, frame):
        pixels = np.repeat([colour([abs(person), 0]), colour([abs(person), 1])], 64, axis=0)[:, None]
        pixels = (pixels * random.uniform(0.6, 1) + random.normal(0, 20, (128, 64, 3))).clip(0, 255)
        name = f"{'-1' if person < 0 else f'{person:04d}'}_c{camera}s1_{frame:06d}_00.jpg"
        save(Image.fromarray(pixels.astype(np.uint8)), folder / part / name)
        (folder / part / "Thumbs.db").touch()

    for camera in (1, 2):
        for person in range(1, 2 * test, 2):
            sighting("query", person, camera, 0)
        for frame in (1, 2):
            for person in range(2, 2 * train + 1, 2):
                sighting("bounding_box_train", person, camera, frame)
            for person in range(1, 2 * test, 2):
                sighting("bounding_box_test", person, camera, frame)
    for person, camera in ((-1, 1), (0, 1), (0, 2)):
        sighting("bounding_box_test", person, camera, 3)
    return folder


def write_chestxray(root, patients=20, folder_of=lambda patient: "images", side=56):
    """Three images a patient, one of them RGBA. A finding is a bright band. Returns each image's findings."""
    random = np.random.default_rng(0)
    lines, findings = [NIH_HEADER], {}
    for patient in range(1, patients + 1):
        for visit in range(3):
            name = f"{patient:08d}_{visit:03d}.png"
            findings[name] = present = (random.random(14) < 0.3) & (np.arange(14) < 13)  # nobody has a hernia
            present &= (patient, visit) != (1, 0)
            image = Image.fromarray((60 + 150 * present[:, None]).astype(np.uint8)).resize((side, side), 0)
            save(image.convert("RGBA" if visit == 1 else "L"), Path(root, folder_of(patient), name))
            labels = "|".join(finding.title() for finding in np.array(FINDINGS)[present]) or "No Finding"
            lines.append(f"{name},{labels},{visit},{patient},58,M,PA,2682,2749,0.143,0.143,")
    Path(root, "Data_Entry_2017_v2020.csv").write_text("\n".join(lines) + "\n")
    for part, is_test in (("test", True), ("train_val", False)):
        listed = [name for name in findings if (int(name[:8]) % 4 == 0) == is_test]
        Path(root, f"{part}_list.txt").write_text("\n".join(listed))
    return findings


def imagenet_images(classes=(0, 498, 985), train=5, val=3, size=(48, 40)):
    """Rows (split, class, file name, image). An image's red is its class over four."""
    for label in classes:
        for number in range(train):
            image = Image.new("RGB", size, (label // 4, 20 * number % 256, 99))
            yield "train", label, f"{synsets()[label]}_{number}.JPEG", image
    for number, label in enumerate(tuple(classes) * val, start=1):
        yield "val", label, f"ILSVRC2012_val_{number:08d}.JPEG", Image.new("RGB", size, (label // 4, number % 256, 9))


def write_imagenet(root, **options):
    for split, label, name, image in imagenet_images(**options):
        save(image, Path(root, split, synsets()[label], name))
