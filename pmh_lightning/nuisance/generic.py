"""Nuisances for when nothing is known of the shift."""

import math
from functools import partial

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from pmh_lightning.errors import require_number
from pmh_lightning.nuisance.base import Nuisance
from pmh_lightning.nuisance.batched import filtered, normal, positions, uniform
from pmh_lightning.nuisance.frames import as_frames, channel_dim, delta_of_frames, require_images
from pmh_lightning.randomness import generator_for

#: The largest standard deviation of each change: of a warp in half sides of the image, of a filter's taps, and of the
#: curve that all channels share, each channel's own curve and a wave in the range of the pixels.
_WARP, _FILTER, _SHARED_CURVE, _OWN_CURVE, _WAVE = 0.06, 0.5, 0.35, 0.1, 0.16
#: The chance that a sample gets each of the changes.
_CHANCE = 0.6
_WARP_KNOTS, _SHARED_KNOTS, _OWN_KNOTS, _CURVE_LEVELS = 5, 3, 6, 256
#: A map that is smaller on either side is not taken for an image.
_SMALLEST_SIDE = 8


class ImageMixture(Nuisance):
    """A broad mixture of random changes to images, for a shift that cannot be named.

    Each sample gets a random choice of a smooth warp, a 3 × 3 filter, a colour curve and a plane wave, each at a random
    strength. The first three follow PRIME (Modas et al., 2022), and the wave follows AFA (Vaish et al., 2024). It takes
    images, clips or volumes in any units, since it reads each channel's range from the batch, and keeps to that range.

    Args:
        strength: The factor that the size of every change is multiplied by.
        warp: Whether it may move pixels, which it must not where the targets are masks, boxes or keypoints.

    Raises:
        PMHError: If ``strength`` is negative or not finite.

    Example:
        >>> ImageMixture().sample(torch.randn(4, 3, 32, 32)).shape
        torch.Size([4, 3, 32, 32])
    """

    _stored_arguments = ("strength", "warp")

    def __init__(self, strength: float = 1.0, *, warp: bool = True) -> None:
        require_number("strength", strength)
        self.strength, self.warp = float(strength), warp

    @property
    def moves_pixels(self) -> bool:
        return self.warp

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        self.check(x)
        return delta_of_frames(x, partial(self._delta, generator))

    def check(self, x: Tensor) -> None:
        require_images("ImageMixture", x)

    def _delta(self, generator: Generator | None, frames: Tensor) -> Tensor:
        lowest = frames.amin(dim=(0, 1, 3, 4), keepdim=True)
        span = frames.amax(dim=(0, 1, 3, 4), keepdim=True) - lowest
        pixels = changed = (frames - lowest) / span.clamp_min(torch.finfo(span.dtype).tiny)
        amounts = frames.new_empty(4, len(frames), 1, 1).uniform_(1 - 1 / _CHANCE, 1, generator=generator)
        warp, taps, curve, wave = (self.strength * amounts.relu()).unbind()
        if self.warp:
            changed = _warped(changed, _WARP * warp, generator)
        else:  # every sample gets a curve, or one in 16 would get no change at all
            curve = self.strength * amounts[2].abs()
        changed = _sharpened_or_smeared(changed, _FILTER * taps, generator).clamp(0, 1)
        changed = _with_wave(_recoloured(changed, curve, generator), _WAVE * wave, generator)
        return (changed.clamp(0, 1) - pixels) * span

    def __repr__(self) -> str:
        return f"ImageMixture(strength={self.strength:g}, warp={self.warp})"


class ScaledNoise(Nuisance):
    """Gaussian noise that is scaled to the data, so that it needs no units.

    Args:
        share: The standard deviation of the noise on each number, as a share of that number's standard deviation over
            the batch. A lone sample's own values stand in for those.

    Raises:
        PMHError: If ``share`` is negative or not finite.

    Example:
        >>> ScaledNoise().sample(torch.tensor([[1.0, 5.0], [2.0, 5.0]]))[:, 1].abs()  # a constant is left alone
        tensor([0., 0.])
    """

    _stored_arguments = ("share",)

    def __init__(self, share: float = 0.25) -> None:
        require_number("share", share)
        self.share = float(share)

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        spread = x.std(dim=0) if len(x) > 1 else x.abs()
        # A column with gaps, which the model fills, is left alone.
        return normal(x, generator, *x.shape) * (self.share * spread.nan_to_num(0, 0))

    def __repr__(self) -> str:
        return f"ScaledNoise(share={self.share:g})"


class Generic(Nuisance):
    """The nuisance of ``PMHCallback()``: an ``ImageMixture`` for images, and ``ScaledNoise`` for anything else.

    A callback chooses when it has seen the model and a batch, and leaves the warp out where the targets are masks,
    boxes or keypoints. Without a callback, it goes by the shape of each batch alone.

    Example:
        >>> Generic().sample(torch.randn(4, 6)).shape
        torch.Size([4, 6])
    """

    _stored_arguments = ()
    _chosen: Nuisance | None = None

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        return (self._chosen or _suited_to(x, is_input=True, may_warp=True)).sample(x, generator)

    def _choose(self, x: Tensor, *, is_input: bool, may_warp: bool) -> None:
        """``is_input`` says that ``x`` is one of the encoder's inputs, and not a hidden layer's output."""
        self._chosen = _suited_to(x, is_input, may_warp)

    def __repr__(self) -> str:
        return "Generic()"


def grid_of_samples(nuisance: Nuisance, images: Tensor, draws: int = 4) -> Tensor:
    """One picture ``(3, height, width)`` from 0 to 1: a row of ``images``, above a row for each draw of δ."""
    generator = generator_for(images.device, "preview")
    rows = [images, *(images + nuisance.sample(images, generator) for _ in range(draws))]
    cells = torch.stack([as_frames(row)[:, 0, :3] for row in rows]).float().cpu().nan_to_num()
    lowest, highest = cells[0].amin(dim=(0, 2, 3), keepdim=True), cells[0].amax(dim=(0, 2, 3), keepdim=True)
    cells = F.pad(((cells - lowest) / (highest - lowest).clamp_min(1e-12)).clamp(0, 1), (1, 1, 1, 1), value=1)
    picture = cells.permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)
    return picture if len(picture) == 3 else picture[:1].repeat(3, 1, 1)


def _suited_to(x: Tensor, is_input: bool, may_warp: bool) -> Nuisance:
    sides = (
        [size for dim, size in enumerate(x.shape) if dim not in (0, channel_dim(x))][-2:] if x.ndim in (4, 5) else []
    )
    return ImageMixture(warp=may_warp) if is_input and sides and min(sides) >= _SMALLEST_SIDE else ScaledNoise()


def _warped(frames: Tensor, amount: Tensor, generator: Generator | None) -> Tensor:
    """A coarse grid of points is moved at random, and the image follows it."""
    axis = torch.linspace(-1, 1, _WARP_KNOTS, dtype=frames.dtype, device=frames.device)
    knots = torch.stack(torch.meshgrid(axis, axis, indexing="xy"))
    knots = knots.addcmul(amount[..., None], normal(frames, generator, len(frames), *knots.shape))
    grid = F.interpolate(knots, frames.shape[-2:], mode="bilinear", align_corners=True).permute(0, 2, 3, 1)
    return F.grid_sample(frames.flatten(1, 2), grid, padding_mode="border", align_corners=True).reshape(frames.shape)


def _sharpened_or_smeared(frames: Tensor, amount: Tensor, generator: Generator | None) -> Tensor:
    """The random taps sum to zero, so an even area keeps its colour.

    They are the same on opposite sides, since any other part would move edges, and could only strengthen detail.
    """
    taps = normal(frames, generator, len(frames), 3, 3)
    taps = amount * taps.lerp(taps.flip(1, 2), 0.5)
    return frames + filtered(frames, taps - taps.mean(dim=(1, 2), keepdim=True))


def _recoloured(frames: Tensor, amount: Tensor, generator: Generator | None) -> Tensor:
    """All channels go through one broad random curve, and each through a weaker one of its own."""
    batch, count, channels = frames.shape[:3]

    def curve(lines: int, knots: int) -> Tensor:
        heights = normal(frames, generator, batch, lines, knots)
        return F.interpolate(heights, _CURVE_LEVELS, mode="linear", align_corners=True)

    own, shared = curve(channels, _OWN_KNOTS), curve(1, _SHARED_KNOTS)
    curves = amount * torch.add(_OWN_CURVE * own, shared, alpha=_SHARED_CURVE)
    levels = (frames * (_CURVE_LEVELS - 1)).nan_to_num().long().flatten(3)
    return frames + curves[:, None].expand(-1, count, -1, -1).gather(3, levels).view(frames.shape)


def _with_wave(frames: Tensor, amount: Tensor, generator: Generator | None) -> Tensor:
    """Each channel gets one wave, of any frequency, direction and phase."""
    batch, _, channels, height, width = frames.shape
    down, across, phase = (2 * math.pi * uniform(frames, generator, 3, batch, 1, channels, 1, 1)).unbind()
    angles = phase.addcmul(down, positions(frames, height)[:, None]).addcmul(across, positions(frames, width))
    return frames.addcmul(amount[..., None, None], angles.sin())
