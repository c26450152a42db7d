from pmh_tasks.vision.shifts import AtRandom, levels
from torch import Tensor

from pmh_lightning.errors import require_number
from pmh_lightning.estimate import Estimated
from pmh_lightning.nuisance.corruptions import brightness, contrast, gamma, saturation


def dusk(factor: float, pixels: Tensor) -> Tensor:
    """Darker, flatter and paler at once."""
    return brightness(factor, contrast(factor, saturation(factor, pixels)))


SHIFTS = {
    **levels(brightness, 0.5, 1.5),
    **levels(contrast, 0.5),
    **levels(gamma, 0.5, 2),
    **levels(saturation, 0.25),
    **levels(dusk, 0.5),
}


def photometric_directions(strength: float = 0.5, rank: int = 32, rows: int = 1024) -> Estimated:
    """Make a nuisance from the strongest directions of changes in brightness, contrast, gamma and saturation.

    Args:
        strength: The size of the changes. Each factor is drawn from 1 − strength to 1 + strength.
        rank: The number of directions to keep.
        rows: The number of training images that are drawn.

    Returns:
        A nuisance that the callback estimates when training starts.
    """
    require_number("strength", strength, positive=True, at_most=1)
    changes = [AtRandom(change, 1 - strength, 1 + strength) for change in (brightness, contrast, gamma, saturation)]
    return Estimated("augmentation", rank=rank, rows=rows, options={"augmentation": changes})
