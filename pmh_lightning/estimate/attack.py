"""Projected gradient descent, and the subspace of its perturbations (D7)."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F

from pmh_lightning._batches.reading import Rows
from pmh_lightning._core.modes import in_eval_mode
from pmh_lightning._core.randomness import generator_for
from pmh_lightning.errors import PMHError, require_choice, require_number
from pmh_lightning.estimate.rows import read
from pmh_lightning.estimate.sketch import Sketch
from pmh_lightning.estimate.spectrum import principal_subspace
from pmh_lightning.nuisance import InPixels, Isotropic, Subspace

Norm = Literal["linf", "l2"]


class PGD:
    """An attack that seeks the δ within ``radius`` that raises a loss most (Madry et al., 2018).

    Args:
        radius: Of the ball around each row, in pixel units if ``std`` is given.
        steps: Of gradient ascent. One step without ``random_start`` is FGSM.
        step_size: By default, 2.5 · radius / steps.
        norm: Of the ball.
        random_start: Whether to start from a random point of the ball.
        mean: As in ``InPixels``.
        std: As in ``InPixels``.
        clamp: As in ``InPixels``.
    """

    def __init__(
        self,
        radius: float,
        steps: int = 7,
        *,
        step_size: float | None = None,
        norm: Norm = "linf",
        random_start: bool = True,
        mean: float | Sequence[float] = 0.0,
        std: float | Sequence[float] = 1.0,
        clamp: tuple[float, float] | None = None,
    ) -> None:
        require_number("radius", radius, positive=True)
        require_number("steps", steps, positive=True)
        require_choice("norm", norm, get_args(Norm))
        self.radius, self.steps, self.norm, self.random_start = radius, int(steps), norm, random_start
        self.step_size = 2.5 * radius / steps if step_size is None else step_size
        require_number("step_size", self.step_size, positive=True)
        self._units = InPixels(Isotropic(0), mean=mean, std=std, clamp=clamp)

    def check(self, x: Tensor) -> None:
        self._units.check(x)

    def delta(self, loss: Callable[[Tensor], Tensor], x: Tensor, generator: Generator | None = None) -> Tensor:
        """One δ for each row of ``x``. ``loss`` is given δ, and no parameter's gradient is touched."""
        pixels = self._units._to_pixels(x.detach().to(torch.promote_types(x.dtype, torch.float32)))
        delta = torch.zeros_like(pixels)
        if self.random_start:
            delta = self._projected(delta.uniform_(-self.radius, self.radius, generator=generator), pixels)
        for _ in range(self.steps):
            slope = gradient_of(lambda d: loss(self._units._to_input_units(d).to(x.dtype)), delta)
            direction = slope.sign() if self.norm == "linf" else unit_rows(slope)
            delta = self._projected(delta + self.step_size * direction, pixels)
        return self._units._to_input_units(delta).to(x.dtype)

    def _projected(self, delta: Tensor, pixels: Tensor) -> Tensor:
        if self.norm == "linf":
            return self._units._clamped(delta.clamp(-self.radius, self.radius), pixels)
        return self._units._clamped(delta.renorm(2, 0, self.radius), pixels)

    def __repr__(self) -> str:
        units = self._units
        arguments = {k: v for k, v in vars(self).items() if k != "_units"} | {"std": units.std, "clamp": units.clamp}
        return f"PGD({', '.join(f'{name}={value!r}' for name, value in arguments.items())})"


def gradient_of(loss: Callable[[Tensor], Tensor], at: Tensor) -> Tensor:
    with torch.enable_grad():
        value = loss(at := at.detach().requires_grad_())
        slope = torch.autograd.grad(value, at, allow_unused=True)[0] if value.requires_grad else None
    if slope is None:
        raise PMHError(
            "The loss has no gradient with respect to δ, so there is nothing to attack. "
            "Check that the encoder does not run under no_grad, and that its output is not detached."
        )
    return slope.nan_to_num()


def unit_rows(x: Tensor) -> Tensor:
    """Gradients of a mean loss can be too small to square, so each row is first scaled by its largest entry."""
    rows = x.reshape(len(x), -1)
    rows = rows / rows.abs().amax(dim=1, keepdim=True).clamp_min(torch.finfo(x.dtype).tiny)
    return F.normalize(rows, dim=1).view(x.shape)


def from_attacks(
    data: Rows,
    model: nn.Module,
    attack: PGD,
    rank: int | None = None,
    *,
    loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy,
    seed: int = 0,
) -> Subspace:
    """D7: the subspace of an attack's perturbations of the inputs. The model runs in eval mode.

    Args:
        data: Rows with their labels.
        model: From inputs to predictions.
        attack: The attack, such as ``PGD(4 / 255)``.
        rank: As in ``from_pairs``.
        loss: Of the predictions and the labels.
        seed: Of the attack's random starts.
    """
    like = next(model.parameters(), torch.empty(0))
    generator, sketch = generator_for(like.device, seed, "attack"), Sketch(rank)
    with in_eval_mode(model):
        for batch in read("data", data):
            if (labels := batch.labels()) is None:
                raise PMHError("data: an attack needs each row's label. Give a pair (x, y), or batches that hold y.")
            x, y = batch.values.to(like), labels.to(like.device, None if labels.is_floating_point() else torch.int64)
            attack.check(x)
            sketch.add(attack.delta(_loss_at(model, loss, x, y), x, generator).to(batch.values))
    return principal_subspace(sketch)


def _loss_at(model: nn.Module, loss: Callable[..., Tensor], x: Tensor, y: Any) -> Callable[[Tensor], Tensor]:
    def at(delta: Tensor) -> Tensor:
        output = model(x + delta)
        # Hugging Face models wrap their predictions. A loss of the user's own is given the output as it is.
        return loss(getattr(output, "logits", output) if loss is F.cross_entropy else output, y).sum()

    return at
