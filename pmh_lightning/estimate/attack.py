"""Projected gradient descent, and the subspace of its perturbations."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F

from pmh_lightning._batches.reading import Rows
from pmh_lightning._modes import in_eval_mode
from pmh_lightning.errors import PMHError, as_count, require_choice, require_number
from pmh_lightning.estimate.rows import read
from pmh_lightning.estimate.sketch import Sketch
from pmh_lightning.estimate.spectrum import principal_subspace
from pmh_lightning.nuisance import InPixels, Isotropic, Subspace
from pmh_lightning.randomness import generator_for

Norm = Literal["linf", "l2"]


class PGD:
    """Projected gradient descent (Madry et al., 2018), an attack that seeks the small change that raises a loss most.

    Args:
        radius: The largest size of each sample's change δ. It is in pixel units if ``std`` is given.
        steps: The number of gradient steps. One step without ``random_start`` is the fast gradient sign method (FGSM).
        step_size: The length of each step. By default it is 2.5 · radius / steps.
        norm: The norm that measures δ. ``"linf"`` limits each coordinate, and ``"l2"`` limits the Euclidean length.
        random_start: Whether to start from a random δ within the radius, and not from zero.
        mean: The mean that was subtracted from the pixels, as one number or one for each channel.
        std: The standard deviation that the pixels were divided by, as one number or one for each channel.
        clamp: The range that attacked pixels are held to, such as ``(0, 1)``. By default there is no limit.

    Raises:
        PMHError: If an argument is out of range.

    Example:
        >>> PGD(radius=0.1).delta(lambda delta: delta[:, 0].sum() - delta[:, 1].sum(), torch.zeros(1, 2))
        tensor([[ 0.1000, -0.1000]])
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
        require_choice("norm", norm, get_args(Norm))
        self.radius, self.steps, self.norm, self.random_start = radius, as_count("steps", steps), norm, random_start
        self.step_size = 2.5 * radius / steps if step_size is None else step_size
        require_number("step_size", self.step_size, positive=True)
        self._units = InPixels(Isotropic(0), mean=mean, std=std, clamp=clamp)

    def check(self, x: Tensor) -> None:
        """Check that the attack's ``mean``, ``std`` and ``clamp`` suit batches like ``x``.

        Args:
            x: A batch of inputs, of shape ``(batch, channels, ...)``.

        Raises:
            PMHError: If the number of channels differs, or if many clean pixels lie outside ``clamp``.
        """
        self._units.check(x)

    def delta(self, loss: Callable[[Tensor], Tensor], x: Tensor, generator: Generator | None = None) -> Tensor:
        """Run the attack on a batch. No parameter's gradient is touched.

        Args:
            loss: A function from δ to the scalar loss at ``x + δ``.
            x: The clean inputs, of shape ``(batch, ...)``.
            generator: The source of the random start, on the device of ``x``. By default the global one is used.

        Returns:
            The changes δ, with the shape, dtype and units of ``x``.

        Raises:
            PMHError: If the loss has no gradient with respect to δ.
        """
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
            "The loss has no gradient with respect to δ, so there is nothing to attack. Check that the encoder does "
            "not run under `torch.no_grad`, and that its output is not detached."
        )
    return slope.nan_to_num()


def unit_rows(x: Tensor) -> Tensor:
    """Gradients of a mean loss can be too small to square, so each sample is first scaled by its largest entry."""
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
    """Estimate a nuisance from the changes that an adversarial attack makes to the inputs.

    Args:
        data: The labelled samples, as a pair ``(x, y)`` of tensors, or a Dataset or DataLoader that gives both.
        model: The model to attack, which maps inputs to predictions. It runs in eval mode.
        attack: The attack, such as ``PGD(4 / 255)``.
        rank: The number of directions to keep. By default it is chosen at the widest gap between the eigenvalues, up to
            64.
        loss: The function of the predictions and the labels that the attack raises.
        seed: The seed of the attack's random starts.

    Returns:
        A subspace whose ``basis`` has shape ``(rank, *input shape)``, with the strongest directions of the attack's
        changes.

    Raises:
        PMHError: If the samples have no labels, or if the loss has no gradient with respect to the inputs.

    Example:
        >>> data = torch.randn(16, 3), torch.arange(16) % 2
        >>> from_attacks(data, nn.Linear(3, 2), PGD(0.1, steps=1), rank=1).basis.shape
        torch.Size([1, 3])
    """
    like = next(model.parameters(), torch.empty(0))
    generator, sketch = generator_for(like.device, seed, "attack"), Sketch(rank)
    with in_eval_mode(model):
        for batch in read("data", data):
            if (labels := batch.labels()) is None:
                raise PMHError(
                    "`data`: an attack needs each sample's label. Give a pair (x, y), or batches that hold y."
                )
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
