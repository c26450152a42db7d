from dataclasses import dataclass

from pmh_tasks.vision.shifts import AtRandom, levels
from torch import Tensor

from pmh_lightning.errors import require_number
from pmh_lightning.estimate import Estimated
from pmh_lightning.nuisance import InPixels, Transform
from pmh_lightning.nuisance.corruptions import noise, occlusion

SHIFTS = {**levels(noise, 0.05, 0.1), **levels(occlusion, 0.1, 0.2, 0.3, 0.4)}


def occlusion_and_noise(area: float = 0.3, sigma: float = 0.05) -> InPixels:
    """Make a nuisance that hides a random rectangle of each crop, and then adds Gaussian noise.

    Neither change moves a keypoint.

    Args:
        area: The share of the crop that is hidden.
        sigma: The standard deviation of the noise, for pixels that run from 0 to 1.

    Returns:
        The nuisance.
    """
    require_number("area", area, at_most=1)
    require_number("sigma", sigma)
    return InPixels(Transform(_OcclusionAndNoise(area, sigma), per_row=True), clamp=(0, 1))


def occlusion_directions(rank: int = 32, rows: int = 4096) -> Estimated:
    """Make a nuisance from the strongest directions of what hiding 10% to 40% of a crop does to it.

    Args:
        rank: The number of directions to keep.
        rows: The number of training crops that are drawn.

    Returns:
        A nuisance that the callback estimates when training starts.
    """
    return Estimated("augmentation", rank=rank, rows=rows, options={"augmentation": AtRandom(occlusion, 0.1, 0.4)})


@dataclass(frozen=True)
class _OcclusionAndNoise:
    """Its repr holds the settings, by which a study knows that it is resumed with the same ones."""

    area: float
    sigma: float

    def __call__(self, pixels: Tensor) -> Tensor:
        return noise(self.sigma, occlusion(self.area, pixels))
