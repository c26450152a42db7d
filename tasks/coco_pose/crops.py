"""A crop around each person. In a crop, coordinates are continuous: a pixel's centre is at its index plus a half."""

import math
import os
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pmh_tasks.coco_pose.files import People
from pmh_tasks.vision.images import read_image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from pmh_lightning.domains.images.files import ImageFiles

_MARGIN = 1.25
_MOST_RESCALING = 0.35
_MOST_TURN = math.radians(45)
_MIRRORED = [0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15]  # after the nose, left and right alternate


class PersonCrops(ImageFiles):
    """Items ``(crop, keypoints in it (17, 3), row of people)``, for the people with a pose."""

    def __init__(self, people: People, height: int, width: int, augment: bool = False, jitter: float = 1.0) -> None:
        self.people, self._rows = people, people.with_a_pose()
        super().__init__(map(os.fsdecode, people.paths[self._rows]))
        self._size, self._augment, self._jitter = np.array([width, height]), augment, jitter

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, int]:
        row = int(self._rows[index])
        centre, scale = self._window(row)
        keypoints = self.people.keypoints[row].astype(np.float64)
        linear = scale * np.eye(2)
        if self._augment:
            rescaling, turn, flip = (2 * torch.rand(3) - 1).tolist()
            rescaling, turn = self._jitter * rescaling, self._jitter * turn
            cos, sin = math.cos(turn * _MOST_TURN), math.sin(turn * _MOST_TURN)
            linear = scale * (1 + rescaling * _MOST_RESCALING) * np.array([[cos, -sin], [sin, cos]])
            if flip > 0:
                linear, keypoints = linear * [-1, 1], keypoints[_MIRRORED]
        origin = centre - linear @ self._size / 2
        to_image = np.column_stack([linear, origin]).flatten().tolist()
        size = int(self._size[0]), int(self._size[1])
        crop = read_image(self.path(index)).transform(size, Image.Transform.AFFINE, to_image, Image.Resampling.BILINEAR)
        points = np.linalg.solve(linear, (keypoints[:, :2] + 0.5 - origin).T).T
        is_labelled = (keypoints[:, 2:] > 0) & ((points >= 0) & (points < self._size)).all(axis=1, keepdims=True)
        return pil_to_tensor(crop), torch.tensor(np.hstack([points, is_labelled]) * is_labelled).float(), row

    def in_image(self, rows: Tensor, keypoints: Tensor) -> Tensor:
        """Keypoints ``(rows, 17, 3)`` found in crops that were not augmented, in COCO's coordinates."""
        centre, scale = self._window(rows.cpu().numpy())
        found = keypoints.cpu().numpy().copy()
        found[..., :2] = centre[:, None] + scale[:, None, None] * (found[..., :2] - self._size / 2) - 0.5
        return torch.from_numpy(found).to(keypoints.device)

    def _window(self, rows: Any) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The crop's centre in the image, and the image's pixels for each of the crop's."""
        corner, sides = np.split(self.people.boxes[rows], 2, axis=-1)
        return corner + sides / 2, _MARGIN * (sides / self._size).max(axis=-1)
