"""Images, clips and volumes of any usual layout, as one shape: ``(batch, frames, channels, height, width)``."""

from collections.abc import Callable

import torch
from torch import Tensor

from pmh_lightning.errors import PMHError

_MOST_OUT_OF_RANGE = 0.1


def float_dtype(x: Tensor) -> torch.dtype:
    """The dtype of a δ for ``x``. Bytes can hold neither a negative change nor a fraction."""
    return torch.float32 if x.dtype == torch.uint8 else x.dtype


def are_pixels(x: Tensor) -> bool:
    """Whether the values run from 0 to 1, but for the few that resizing or random erasing may have put outside."""
    return float(((x < -0.01) | (x > 1.01)).float().mean()) < _MOST_OUT_OF_RANGE


def require_images(name: str, x: Tensor) -> None:
    if x.ndim not in (4, 5):
        raise PMHError(
            f"{name} needs images of shape (batch, channels, height, width), or clips or volumes with one more "
            f"dimension, but δ is added to a tensor of shape {tuple(x.shape)}. Pass the place that holds the images as "
            "`inject`."
        )


def channel_dim(x: Tensor) -> int:
    """The first place where 1 or 3 channels may stand and do. Any other number of them comes right after the batch."""
    return next((dim for dim in (1, x.ndim - 3, x.ndim - 1) if x.shape[dim] in (1, 3)), 1)


def as_frames(x: Tensor) -> Tensor:
    """A view of ``x``. An image is one frame, and a volume's frames are its slices."""
    frames = x.movedim(channel_dim(x), -3)
    return frames if x.ndim == 5 else frames.unsqueeze(1)


def delta_of_frames(x: Tensor, delta_of: Callable[[Tensor], Tensor]) -> Tensor:
    """The δ for ``x``, from a function that gives the δ of float32 frames. Bytes reach it as pixels from 0 to 1."""
    is_bytes = x.dtype == torch.uint8
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        frames = as_frames(x).float()
        delta = 255 * delta_of(frames / 255) if is_bytes else delta_of(frames)
    delta = delta if x.ndim == 5 else delta.squeeze(1)
    return delta.movedim(-3, channel_dim(x)).to(float_dtype(x)).contiguous()
