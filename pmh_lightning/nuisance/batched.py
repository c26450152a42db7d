"""Changes to a whole batch of frames from 0 to 1, on its device, in a number of operations that ignores its size.

``frames`` has the shape ``(batch, frames, channels, height, width)``, and an amount has ``(batch, 1, 1, 1, 1)``.
"""

import math
from functools import lru_cache

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

#: The weights of red, green and blue in the luma of ITU-R BT.601, which JPEG uses.
_LUMA = (0.299, 0.587, 0.114)
#: The example tables of ITU-T T.81, Annex K, for luma and for chroma. Encoders use them at quality 50.
# fmt: off
_QUANTISATION = (
    (16, 11, 10, 16, 24, 40, 51, 61, 12, 12, 14, 19, 26, 58, 60, 55, 14, 13, 16, 24, 40, 57, 69, 56,
     14, 17, 22, 29, 51, 87, 80, 62, 18, 22, 37, 56, 68, 109, 103, 77, 24, 35, 55, 64, 81, 104, 113, 92,
     49, 64, 78, 87, 103, 121, 120, 101, 72, 92, 95, 98, 112, 100, 103, 99),
    (17, 18, 24, 47, 99, 99, 99, 99, 18, 21, 26, 66, 99, 99, 99, 99, 24, 26, 56, 99, 99, 99, 99, 99,
     47, 66, *[99] * 38),
)
# fmt: on


def uniform(like: Tensor, generator: Generator | None, *shape: int) -> Tensor:
    return torch.rand(shape, generator=generator, dtype=like.dtype, device=like.device)


def normal(like: Tensor, generator: Generator | None, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=like.dtype, device=like.device)


def positions(like: Tensor, count: int) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device)


def filtered(frames: Tensor, kernels: Tensor) -> Tensor:
    """Each sample under its own kernel, from ``kernels`` of shape ``(batch, rows, columns)``, with mirrored borders."""
    rows, columns = (side // 2 for side in kernels.shape[1:])
    planes = F.pad(frames.flatten(1, 2), (columns, columns, rows, rows), mode="reflect")
    # With the samples as a convolution's channels, each is a group that has a kernel to itself.
    return F.conv2d(planes.transpose(0, 1), kernels[:, None], groups=len(frames)).transpose(0, 1).reshape(frames.shape)


def blurred(frames: Tensor, sigma: Tensor, largest_sigma: float) -> Tensor:
    """A kernel ends at three of its own standard deviations. ``largest_sigma`` saves reading them from the device."""
    radius = min(math.ceil(3 * largest_sigma), min(frames.shape[-2:]) - 1)
    offsets, sigma = positions(frames, 2 * radius + 1) - radius, sigma.view(-1, 1)
    kernels = (offsets / sigma.clamp_min(1e-3)).square().mul(-0.5).exp() * (offsets.abs() <= (3 * sigma).ceil())
    kernels = kernels / kernels.sum(dim=1, keepdim=True)
    return filtered(filtered(frames, kernels[:, None, :]), kernels[:, :, None])


def relit(frames: Tensor, brightness: Tensor, contrast: Tensor, gamma: Tensor) -> Tensor:
    frames = (brightness * frames).clamp(0, 1)
    means = frames.mean(dim=(3, 4), keepdim=True)
    if frames.shape[2] == 3:
        means = 3 * means * _colour_matrices(frames.device)[0][0].view(3, 1, 1)
    return torch.lerp(means.mean(dim=2, keepdim=True), frames, contrast).clamp(0, 1).pow(gamma)


def occluded(frames: Tensor, area: Tensor, generator: Generator | None) -> Tensor:
    """A black rectangle of the image's own proportions hides this share of it."""
    spans = []
    for side in frames.shape[-2:]:
        length = (side * area.sqrt()).round()
        start = (uniform(frames, generator, *area.shape) * (side - length + 1)).floor()
        offsets = positions(frames, side) - start
        spans.append((offsets >= 0) & (offsets < length))
    return frames.masked_fill(spans[0].mT & spans[1], 0)


def compressed(frames: Tensor, quality: Tensor) -> Tensor:
    """The lossy steps of JPEG, with chroma at half the resolution. Channels that are not RGB each count as luma."""
    height, width = frames.shape[-2:]
    quality = quality.round().view(-1, 1, 1, 1, 1)
    percent = torch.where(quality < 50, (5000 / quality).floor(), 200 - 2 * quality)
    tables = ((_tables(frames.device) * percent + 50) / 100).floor().clamp(1, 255)
    images = F.pad((255 * frames.flatten(0, 1)).round(), (0, -width % 16, 0, -height % 16), mode="replicate") - 128
    if frames.shape[2] == 3:
        to_ycbcr, to_rgb = _colour_matrices(frames.device)
        luma, chroma = torch.einsum("oc,nchw->nohw", to_ycbcr, images).round().split([1, 2], dim=1)
        chroma = _quantised(F.avg_pool2d(chroma, 2).round(), tables[:, 1:])
        chroma = F.interpolate(chroma, scale_factor=2, mode="bilinear")
        images = torch.einsum("oc,nchw->nohw", to_rgb, torch.cat([_quantised(luma, tables[:, :1]), chroma], dim=1))
    else:
        images = _quantised(images, tables[:, :1])
    return ((images[..., :height, :width] + 128).round().clamp(0, 255) / 255).reshape(frames.shape)


def _quantised(planes: Tensor, steps: Tensor) -> Tensor:
    """Round the cosine transform of each 8 × 8 block to its sample's ``steps``, of shape ``(batch, 1, 1, 1, 64)``."""
    height, width = planes.shape[-2:]
    blocks = planes.reshape(len(steps), -1, height // 8, 8, width // 8, 8).transpose(3, 4).flatten(4)
    basis = _cosine_basis(planes.device)
    blocks = ((blocks @ basis.T / steps).round() * steps) @ basis
    return blocks.unflatten(4, (8, 8)).transpose(3, 4).reshape(planes.shape).round().clamp(-128, 127)


# These are kept for each device, since a copy from the host would wait for it.
@lru_cache
def _tables(device: torch.device) -> Tensor:
    return torch.tensor(_QUANTISATION, dtype=torch.float32, device=device).view(2, 1, 1, 64)


@lru_cache
def _cosine_basis(device: torch.device) -> Tensor:
    index = torch.arange(8, dtype=torch.float32, device="cpu")
    basis = F.normalize(torch.cos(index[:, None] * (2 * index + 1) * math.pi / 16), dim=1)
    return torch.kron(basis, basis).to(device)


@lru_cache
def _colour_matrices(device: torch.device) -> tuple[Tensor, Tensor]:
    """From RGB to YCbCr, and back."""
    luma, (red, _, blue) = torch.tensor(_LUMA, dtype=torch.float32, device="cpu"), torch.eye(3, device="cpu").float()
    matrix = torch.stack([luma, (blue - luma) / (2 - 2 * _LUMA[2]), (red - luma) / (2 - 2 * _LUMA[0])])
    return matrix.to(device), matrix.inverse().to(device)
