import torch
from pmh_tasks.digits.data import digit_splits

from pmh_lightning import estimate
from pmh_lightning.errors import PMHError, require_number
from pmh_lightning.nuisance import Subspace

_SENSOR_NOISE = 0.02  # on each pixel of the second view


def illumination(strength: float = 0.3) -> Subspace:
    """Make a nuisance of uneven light on 8×8 digits: a brightness, a slope across, a slope down and a twist.

    Args:
        strength: The root mean square change that each of the four makes to a pixel, which runs from 0 to 1.

    Returns:
        The nuisance.
    """
    require_number("strength", strength)
    flat, slope = torch.ones(8), torch.linspace(-1, 1, 8)
    fields = torch.stack([torch.outer(down, across) for down in (flat, slope) for across in (flat, slope)])
    return Subspace((fields / fields.square().mean(dim=(1, 2), keepdim=True).sqrt())[:, None], strength)


def estimated_illumination(strength: float = 0.3, pairs: int = 200) -> Subspace:
    """Estimate the illumination from training images under both lights, as a user who does not know it would.

    Args:
        strength: The root mean square change that each of the illumination's four parts makes to a pixel.
        pairs: The number of images that are seen under both lights.

    Returns:
        The estimated nuisance.

    Raises:
        PMHError: If ``pairs`` is below 1, or more than there are training images.
    """
    images = digit_splits()[0].tensors[0]
    if not 1 <= pairs <= len(images):
        raise PMHError(f"`pairs`: got {pairs}, but it must be from 1 to {len(images)}.")
    generator = torch.Generator().manual_seed(0)
    clean = images[:pairs]
    noise = _SENSOR_NOISE * torch.randn(clean.shape, generator=generator)
    return estimate.from_pairs(clean, clean + illumination(strength).sample(clean, generator) + noise)
