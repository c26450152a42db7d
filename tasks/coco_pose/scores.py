"""PCK, OKS and COCO's keypoint AP, all in the image's own coordinates."""

import io
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pmh_tasks.coco_pose.files import People
from pmh_tasks.vision.gathered import Gathered
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval, Params
from torch import Tensor

_PCK_SHARE = 0.05
_CONFIDENT = 0.2


class PoseScores(Gathered):
    """Of keypoints ``(rows, 17, 3)``, as x, y and confidence, that were found for rows of ``people``."""

    def __init__(self, people: People) -> None:
        super().__init__("keypoints")
        self._people = people

    def compute(self) -> dict[str, Tensor]:
        rows, found = (column.cpu().numpy() for column in self.gathered())
        truth = self._people.select(rows)
        is_labelled = truth.keypoints[..., 2] > 0
        distance = np.linalg.norm(found[..., :2] - truth.keypoints[..., :2], axis=-1)
        is_near = distance <= _PCK_SHARE * truth.boxes[:, 2:].max(axis=1, keepdims=True)
        variance = (2 * Params("keypoints").kpt_oks_sigmas) ** 2 * (truth.areas[:, None] + np.spacing(1))
        similarity = np.exp(-(distance**2) / (2 * variance))
        scores = {
            "pck": is_near.mean(where=is_labelled),
            "oks": similarity.mean(axis=1, where=is_labelled).mean(),
            "ap": _average_precision(self._people, rows, found),
        }
        return {name: torch.tensor(float(score), device=self.device) for name, score in scores.items()}


def _average_precision(people: People, rows: NDArray[Any], found: NDArray[Any]) -> float:
    """pycocotools ignores an annotation whose ``num_keypoints`` is 0. So are crowds, and people that were not run."""
    was_run = np.isin(np.arange(len(people.areas)), rows)
    truth = [
        {
            "image_id": int(people.image_ids[row]),
            "keypoints": people.keypoints[row].flatten(),
            "num_keypoints": int(was_run[row]),
            "bbox": people.boxes[row],
            "area": people.areas[row],
            "iscrowd": int(people.is_crowd[row]),
        }
        for row in np.flatnonzero(np.isin(people.image_ids, people.image_ids[rows]))
    ]
    is_confident = found[..., 2] > _CONFIDENT
    ranking = (found[..., 2] * is_confident).sum(axis=1) / is_confident.sum(axis=1).clip(min=1)
    answers = [
        {"image_id": int(image), "keypoints": keypoints.flatten(), "score": score, "area": area}
        for image, area, keypoints, score in zip(
            people.image_ids[rows], people.areas[rows], found, ranking, strict=True
        )
    ]
    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(_as_coco(truth), _as_coco(answers), "keypoints")
        evaluation.params.areaRng = evaluation.params.areaRng[:1]  # people of all sizes
        evaluation.evaluate()
        evaluation.accumulate()
    return float(evaluation.eval["precision"].mean())


def _as_coco(annotations: list[dict[str, Any]]) -> COCO:
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in {annotation["image_id"] for annotation in annotations}],
        "categories": [{"id": 1}],
        "annotations": [annotation | {"id": n, "category_id": 1} for n, annotation in enumerate(annotations, start=1)],
    }
    coco.createIndex()
    return coco
