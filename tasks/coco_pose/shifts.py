from dataclasses import dataclass

from pmh_tasks.vision.shifts import AtRandom, levels
from torch import Tensor

from pmh_lightning.errors import require_number
from pmh_lightning.estimate import Estimated
from pmh_lightning.nuisance import InPixels, Transform
from pmh_lightning.nuisance.corruptions import noise, occlusion

SHIFTS = {**levels(noise, 0.05, 0.1), **levels(occlusion, 0.1, 0.2, 0.3, 0.4)}


def occlusion_and_noise(area: float = 0.3, sigma: float = 0.05) -> InPixels:
    """A black rectangle at a random place in each crop, and then Gaussian noise. Neither moves a keypoint.

    Args:
        area: The share of the crop that is hidden.
        sigma: The noise's standard deviation, for pixels that run from 0 to 1.
    """
    require_number("area", area, at_most=1)
    require_number("sigma", sigma)
    return InPixels(Transform(_OcclusionAndNoise(area, sigma), per_row=True), clamp=(0, 1))


def occlusion_directions(rank: int = 32, rows: int = 4096) -> Estimated:
    """D3: the leading directions of what a black rectangle over 10% to 40% of a crop does to it.

    Args:
        rank: How many directions are kept.
        rows: How many training crops are drawn.
    """
    return Estimated("augmentation", rank=rank, rows=rows, options={"augmentation": AtRandom(occlusion, 0.1, 0.4)})


@dataclass(frozen=True)
class _OcclusionAndNoise:
    """Its repr holds the settings, by which a study knows that it is resumed with the same ones."""

    area: float
    sigma: float

    def __call__(self, pixels: Tensor) -> Tensor:
        return noise(self.sigma, occlusion(self.area, pixels))
