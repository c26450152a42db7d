"""The stages of a kernel model on rescaled columns."""

import torch
from torch import Tensor
from torch.nn import functional as F

from pmh_lightning._portable.stages import Stage


class SignedRoot(Stage):
    """Takes the root of the distance from ``origin``, with its sign, in the columns where ``is_bent`` is 1."""

    origin: Tensor
    is_bent: Tensor

    def __init__(self, origin: Tensor, is_bent: Tensor) -> None:
        super().__init__(origin=origin, is_bent=is_bent)

    def forward(self, x: Tensor) -> Tensor:
        distance = x - self.origin
        # Without the offset the slope at the origin is infinite, and rounding there would reach the prediction.
        return torch.where(self.is_bent > 0, distance / (distance.abs() + 1e-3).sqrt(), x)


class UnitLength(Stage):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=1)


class Similarities(Stage):
    """``exp(sharpness * (cosine - 1))`` between a sample and each of ``centres``, all of unit length."""

    centres: Tensor
    sharpness: float

    def __init__(self, centres: Tensor, sharpness: float) -> None:
        super().__init__(centres=centres, sharpness=sharpness)

    def forward(self, x: Tensor) -> Tensor:
        return (self.sharpness * (x @ self.centres.T - 1)).exp()
