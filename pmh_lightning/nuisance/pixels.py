from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance.base import Nuisance, Wrapper
from pmh_lightning.nuisance.frames import channel_dim

_MOST_OUT_OF_RANGE = 0.25


class InPixels(Wrapper):
    """A nuisance that is given in pixel units, for images that reach the model as ``(pixels - mean) / std``.

    Images that reach it as bytes are divided by 255, and ``mean`` and ``std`` are then not used.

    Args:
        nuisance: The nuisance that acts on the pixels.
        mean: The mean that was subtracted, as one number or one for each channel.
        std: The standard deviation that the pixels were divided by, as one number or one for each channel.
        clamp: The range that perturbed pixels are held to, such as ``(0, 1)``. By default there is no limit.

    Raises:
        PMHError: If ``std`` is not positive, or if ``clamp`` is not ``(lowest, highest)``.

    Example:
        >>> from pmh_lightning.nuisance import Transform
        >>> brighter = InPixels(Transform(lambda pixels: pixels + 0.25), mean=0.5, std=0.25, clamp=(0, 1))
        >>> brighter.sample(torch.tensor([[0.0, 1.5]]))  # pixels of 0.5 and 0.875
        tensor([[1.0000, 0.5000]])
    """

    _stored_arguments = ("nuisance", "mean", "std", "clamp")

    def __init__(
        self,
        nuisance: Nuisance,
        *,
        mean: float | Sequence[float] = 0.0,
        std: float | Sequence[float] = 1.0,
        clamp: tuple[float, float] | None = None,
    ) -> None:
        super().__init__(nuisance)
        self.mean: list[float] = torch.as_tensor(mean, dtype=torch.float64).flatten().tolist()
        self.std: list[float] = torch.as_tensor(std, dtype=torch.float64).flatten().tolist()
        if not all(value > 0 for value in self.std):
            raise PMHError(f"`std`: got {std}, but each must be above 0.")
        if clamp is not None and not (len(clamp) == 2 and clamp[0] < clamp[1]):
            raise PMHError(f"`clamp`: got {clamp}, but it must be (lowest, highest), such as (0, 1).")
        self.clamp = None if clamp is None else (clamp[0], clamp[1])
        self._on_device: dict[tuple[torch.device, torch.dtype, int], tuple[Tensor, Tensor]] = {}

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        pixels = self._to_pixels(x)
        delta = self._clamped(self.nuisance.sample(pixels, generator), pixels)
        return 255 * delta if x.dtype == torch.uint8 else self._to_input_units(delta)

    def check(self, x: Tensor) -> None:
        channels = x.shape[self._channel_dim(x)] if x.ndim > 1 else 1
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, channels):
                raise PMHError(
                    f"`{name}`: it has {len(values)} values, but inputs of shape {tuple(x.shape)} have {channels} "
                    f"channels. Give one number, or {channels}."
                )
        pixels = self._to_pixels(x)
        if self.clamp is not None:
            low, high = self.clamp
            rounding = (high - low) / 100
            outside = float(((pixels < low - rounding) | (pixels > high + rounding)).float().mean())
            if outside > _MOST_OUT_OF_RANGE:
                raise PMHError(
                    f"`clamp`: {outside:.0%} of the clean pixels lie outside {self.clamp}; they run from "
                    f"{pixels.min():.3g} to {pixels.max():.3g}. Give the `mean` and `std` that the images were "
                    "normalised with, or the range that they really have."
                )
        self.nuisance.check(pixels)

    def _to_pixels(self, x: Tensor) -> Tensor:
        """Undo the normalisation."""
        if x.dtype == torch.uint8:
            return x / 255
        mean, std = self._mean_and_std(x)
        return torch.addcmul(mean, x, std)

    def _to_input_units(self, delta: Tensor) -> Tensor:
        """A change of the pixels, as the model sees it."""
        return delta / self._mean_and_std(delta)[1]

    def _clamped(self, delta: Tensor, pixels: Tensor) -> Tensor:
        """A clean value that is out of range already (random erasing makes some) is not pulled in: δ = 0 stays 0."""
        if self.clamp is None:
            return delta
        low, high = self.clamp
        return delta.clamp((low - pixels).clamp_max_(0), (high - pixels).clamp_min_(0))

    def _like(self, nuisance: Nuisance) -> "InPixels":
        return InPixels(nuisance, mean=self.mean, std=self.std, clamp=self.clamp)

    def _covariance_factor(self, x: Tensor) -> Tensor | None:
        inner = self.nuisance._covariance_factor(x)
        return None if inner is None else self._to_input_units(inner)

    def _channel_dim(self, x: Tensor) -> int:
        """Clips may hold their frames before their channels, and images their channels last."""
        is_elsewhere = x.ndim in (4, 5) and x.shape[1] != max(len(self.mean), len(self.std))
        return channel_dim(x) if is_elsewhere else 1

    def _mean_and_std(self, x: Tensor) -> tuple[Tensor, Tensor]:
        later_dims = x.ndim - 1 - self._channel_dim(x)
        key = (x.device, x.dtype, later_dims)
        if key not in self._on_device:
            shape = (-1,) + (1,) * later_dims
            with torch.inference_mode(False):  # a copy made in validation is used again in training
                mean, std = (torch.tensor(v, dtype=x.dtype, device=x.device) for v in (self.mean, self.std))
                self._on_device[key] = mean.view(shape), std.view(shape)
        return self._on_device[key]

    def __repr__(self) -> str:
        mean, std = (", ".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        return f"InPixels({self.nuisance!r}, mean=[{mean}], std=[{std}], clamp={self.clamp})"
