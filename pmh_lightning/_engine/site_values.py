"""Whatever a site holds, an edit sees one floating-point batch: bytes are scaled, and a list's items are joined."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional as F

from pmh_lightning._engine.plan import Site
from pmh_lightning.errors import PMHError

_BRIGHTEST = 255


class SiteValue:
    """The tensors at one site in one call. ``batch`` holds them all, with zeros around those that are smaller."""

    def __init__(self, site: Site, tensors: Sequence[Tensor]) -> None:
        self._site, self._tensors = site, tensors
        parts = [x / _BRIGHTEST if x.dtype == torch.uint8 else x for x in tensors]
        self._parts = [x[None] for x in parts] if site.holds_samples else parts
        self._time = None if site.holds_samples else _time_dimension(parts)
        self.batch = self._joined(self._parts)

    def drawn(self, draw: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        """``draw(batch)``, but for items of several sizes it is called on each, so that it never sees the padding."""
        if self._time is not None or len({x.shape[1:] for x in self._parts}) == 1:
            return draw(batch)
        return self._joined([draw(part) for part in self._split(batch)])

    def tensors_from(self, batch: Tensor) -> list[Tensor]:
        """An edited ``batch``, in the form in which the encoder takes it."""
        edited = []
        for given, before, after in zip(self._tensors, self._parts, self._split(batch), strict=True):
            if self._site.holds_samples:
                before, after = before[0], after[0]
            edited.append(
                self._as_bytes(given + _BRIGHTEST * (after - before)) if given.dtype == torch.uint8 else after
            )
        return edited

    def _as_bytes(self, x: Tensor) -> Tensor:
        if not x.requires_grad and forward_ad.unpack_dual(x).tangent is None:
            return x.round().clamp(0, _BRIGHTEST).to(torch.uint8)
        if not self._site.takes_floats:
            raise PMHError(
                f"This needs a derivative with respect to {self._site}, which holds bytes, and the encoder does not "
                "take the same values as floats. Convert the images to floats before the step passes them to it."
            )
        return x

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        if self._time is not None:
            return torch.cat(list(parts), self._time)
        largest = [max(sizes) for sizes in zip(*(x.shape[1:] for x in parts), strict=True)]
        gaps = [[most - size for most, size in zip(largest, x.shape[1:], strict=True)] for x in parts]
        pads = [[side for gap in reversed(each) for side in (0, gap)] for each in gaps]
        return torch.cat([F.pad(x, pad) for x, pad in zip(parts, pads, strict=True)])

    def _split(self, batch: Tensor) -> list[Tensor]:
        if len(self._parts) == 1:
            return [batch]
        dim = self._time or 0
        pieces = batch.split([x.shape[dim] for x in self._parts], dim)
        return [x[tuple(map(slice, part.shape))].clone() for x, part in zip(pieces, self._parts, strict=True)]


def _time_dimension(parts: Sequence[Tensor]) -> int | None:
    """Clips that differ only in their number of frames are the same videos at several rates, and share their δ."""
    if len(parts) == 1 or any(x.ndim != 5 for x in parts):
        return None
    differing = [dim for dim in range(5) if len({x.shape[dim] for x in parts}) > 1]
    return differing[0] if differing in ([1], [2]) else None
