"""The weight that sets itself: it keeps the penalty's gradient at the features in proportion to the task's.

Let g be the task's gradient at the features φ, and S = ‖g‖·‖φ − φ̄‖ the loss's sensitivity to a relative change of what
sets the samples apart. A penalty P on features of unit length has a gradient of 2·√P / ‖φ‖ there, so the term
``RATIO · S · √P`` has one of ``RATIO · ‖g‖`` times the spread ‖φ − φ̄‖ / ‖φ‖, whatever the units of the loss, of the
features and of δ. A model that has not begun to learn gives all samples much the same features, or has a loss that
hardly depends on them. Either way S is small, and the penalty holds back.

Features move mostly in the directions in which they differ between samples, and the weights answer most to a push in
those. Where g points elsewhere, as under a wide head that is still learning, the penalty would outweigh the task at the
weights. So S is also multiplied by g's ``alignment`` with those directions.

S is read in the ordinary backward pass of a few steps that add no penalty, so it costs no further pass.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from pmh_lightning._engine import Loop

#: A convolutional network's spread is about 0.7. On CIFAR-10's validation images, gradients of 0.02 and 0.05 of the
#: task's did equally well, and one of 0.125 cost over three points of accuracy.
RATIO = 1 / 16
#: The batches from one reading to the next. It is a prime, so that it takes its share of any rhythm of penalties.
_PERIOD = 13
_NEW_READINGS_SHARE = 0.5
#: Networks that had learnt CIFAR-10 or HAR had 0.4 to 0.55 of the energy that ``alignment`` compares, and one that was
#: learning Market-1501's 751 people had 0.05. The floor keeps the penalty from ever being switched off.
_ALIGNED, _LEAST_ALIGNMENT = 0.4, 1 / 8
_MOST_DIRECTIONS = 128
#: Below this, a penalty is rounding, and its root has no gradient worth following.
_LEAST_PENALTY = 1e-12


class GradientReading:
    """The sensitivity in one step. It is known once the step's backward pass has run."""

    def __init__(self, normalize: bool) -> None:
        self._normalize = normalize
        self._size: Tensor | None = None
        self._loss_scale: Tensor | None = None
        self._loss: Tensor | None = None
        self._sensitivity: Tensor | None = None

    @property
    def sensitivity(self) -> Tensor | None:
        """The size of the loss stands in where no gradient reaches the features, as when a head reads other outputs."""
        if self._sensitivity is not None or self._loss_scale is None or self._loss is None:
            return self._sensitivity
        return self._loss.abs().float()

    def watch_features(self, features: Tensor) -> None:
        """Of several layers or calls, the last one counts."""
        if not features.requires_grad:
            return
        values = features.detach()
        size = _norm(values - values.mean(dim=0) if len(values) > 1 else values)
        if not self._normalize:  # they are compared as they are, which is as if each had unit length
            size = size / _norm(values).clamp_min(torch.finfo(size.dtype).tiny) * len(values) ** 0.5
        self._size = size
        features.register_hook(partial(self._note_gradient, size, _directions(values)))

    def watch_loss(self, loss: Tensor) -> None:
        """Accumulation and a GradScaler multiply the loss later on, and the gradient that reaches it says by what."""
        if loss.requires_grad and self._size is not None and self._sensitivity is None:
            self._loss = loss.detach().reshape(())
            loss.register_hook(self._note_loss_scale)

    def _note_loss_scale(self, gradient: Tensor) -> None:
        self._loss_scale = gradient.detach().reshape(()).abs()

    def _note_gradient(self, size: Tensor, directions: Tensor, gradient: Tensor | None) -> None:
        # A gradient that the step takes for its own ends, such as a force, comes before that of the loss.
        if self._loss_scale is not None and self._sensitivity is None and gradient is not None and size is self._size:
            gradient = gradient.detach()
            self._sensitivity = _norm(gradient) / self._loss_scale * size * alignment(gradient, directions)


class Balance:
    """A running mean of the readings, which all processes share."""

    def __init__(self, normalize: bool) -> None:
        self._normalize = normalize
        #: It is None until a step has been read.
        self.sensitivity: Tensor | None = None
        self._reading: GradientReading | None = None

    def is_due(self, batches: int) -> bool:
        return self.sensitivity is None or batches % _PERIOD == 0

    def new_reading(self) -> GradientReading:
        self._reading = GradientReading(self._normalize)
        return self._reading

    def take_in_reading(self, loop: Loop) -> None:
        """Every process calls this at the same point, after the backward pass."""
        if self._reading is not None:
            self.sensitivity = self._with_reading(loop.summed(self._own_reading(loop.device)))
            self._reading = None

    def state_dict(self) -> dict[str, Any]:
        """One process may be asked alone, so a reading that has not been shared yet counts as it is."""
        is_current = self._reading is None
        return {"sensitivity": self.sensitivity if is_current else self._with_reading(self._own_reading("cpu"))}

    def _own_reading(self, device: torch.device | str) -> Tensor:
        """The reading and its count, which is 0 if the step was skipped or a GradScaler overflowed."""
        found = None if self._reading is None else self._reading.sensitivity
        if found is None:
            return torch.zeros(2, dtype=torch.float32, device=device)
        return torch.stack([found.nan_to_num(0, 0), found.isfinite()]).to(device, torch.float32)

    def _with_reading(self, sum_and_count: Tensor) -> Tensor | None:
        total, count = sum_and_count
        if self.sensitivity is None:  # only the first readings wait for the device
            return total / count if count else None
        before = self.sensitivity.to(total)
        return torch.where(count > 0, before.lerp(total / count, _NEW_READINGS_SHARE), before)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sensitivity, self._reading = state["sensitivity"], None


def balanced(penalty: Tensor, sensitivity: Tensor) -> tuple[Tensor, Tensor]:
    """The term that joins the loss, and the fixed weight that would give the penalty the same gradient."""
    root = penalty.clamp_min(_LEAST_PENALTY).sqrt()
    strength = RATIO * sensitivity
    return strength * root, strength / (2 * root.detach())


def alignment(gradient: Tensor, directions: Tensor) -> Tensor:
    """The gradient's energy along ``directions``, over that of a typical one of them, scaled and limited to 1."""
    with torch.autocast(gradient.device.type, enabled=False):
        along, typical = ((_of_unit_norm(x) @ directions.T).square().sum() for x in (_vectors(gradient), directions))
    return (along / (_ALIGNED * typical)).nan_to_num(1, 1).clamp(_LEAST_ALIGNMENT, 1)


def _directions(features: Tensor) -> Tensor:
    """How some of the feature vectors differ from their mean, as a copy that an in-place layer cannot change."""
    vectors = _vectors(features)
    # An odd stride does not keep to one column of a map.
    some = vectors[:: len(vectors) // _MOST_DIRECTIONS | 1].float()
    return _of_unit_norm(some - some.mean(dim=0))


def _vectors(x: Tensor) -> Tensor:
    """One for each sample, token or position of a map."""
    x = x.movedim(1, -1) if x.ndim > 3 else x
    return x.flatten(0, -2) if x.ndim > 1 else x[:, None]


def _of_unit_norm(x: Tensor) -> Tensor:
    return x.float() / _norm(x).float()


def _norm(x: Tensor) -> Tensor:
    """In single precision or more, since squares overflow in half."""
    return torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32))
