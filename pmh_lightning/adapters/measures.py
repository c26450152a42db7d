"""What an adapter does to clean features."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pmh_lightning._modes import in_eval_mode
from pmh_lightning.adapters.features import Features, require_features
from pmh_lightning.adapters.sliced import random_directions, sliced_wasserstein
from pmh_lightning.errors import PMHError
from pmh_lightning.randomness import generator_for

#: From features to a score for each class.
Head = Callable[[Tensor], Tensor]

_MOST_ROWS_PAIRED = 4096
_DIRECTIONS = 256


@dataclass(frozen=True)
class Damage:
    """What an adapter does to clean features, and how far augmented ones still lie from them. ``damage`` makes it.

    The first three attributes are 0 for an adapter that leaves clean features alone.

    Attributes:
        distortion: The relative error of the distances between samples, once they are brought to the best common scale.
        rigid_residual: The change that is left after the best rotation, reflection and shift, relative to the features'
            spread.
        sliced_wasserstein: The sliced Wasserstein distance between the features before and after, relative to their
            spread. It is None if the width changes.
        scale: The factor by which distances have grown.
        drift: The distance of augmented features from their clean ones, relative to the adapted features' spread.
        head_clean: The accuracy of the existing head on adapted clean features, or None without a head.
        head_augmented: The accuracy of the existing head on adapted augmented features, or None without a head.
    """

    distortion: float
    rigid_residual: float
    sliced_wasserstein: float | None
    scale: float
    drift: float
    head_clean: float | None = None
    head_augmented: float | None = None


@torch.no_grad()
def damage(adapter: nn.Module, features: Features, head: Head | None = None) -> Damage:
    """Measure how much an adapter distorts clean features, and how much drift it leaves.

    Args:
        adapter: The adapter, as ``fit`` returns it. Pass ``nn.Identity()`` for the figures without one.
        features: Features from ``extract`` that the adapter was not fitted to.
        head: The classifier that was trained on the encoder's own features. It is scored, and not retrained.

    Returns:
        The measures of distortion and drift, with the head's accuracies if there is a head.

    Raises:
        PMHError: If all samples have the same features, or if ``head`` is given and there are no labels or the adapter
            changes the width.

    Example:
        >>> clean = torch.randn(16, 4)
        >>> round(damage(nn.Identity(), Features(clean, clean[None] + 1)).distortion, 6)
        0.0
    """
    require_features("features", features)
    spread = _spread(features.clean)
    if not spread:
        raise PMHError(
            "`features`: all samples are alike, so there is no geometry to measure. Give samples that differ."
        )
    before, after = features.clean, adapted(adapter, features)
    keeps_width = before.shape == after.clean.shape
    if head is not None and not keeps_width:
        raise PMHError(
            "`head`: the adapter changes the features' width, so the existing head cannot read them. Leave `head` out."
        )
    generator = generator_for("cpu", "damage")
    paired = torch.randperm(len(before), generator=generator)[:_MOST_ROWS_PAIRED]
    distortion, scale = distance_distortion(before[paired], after.clean[paired])
    directions = random_directions(_DIRECTIONS, before.shape[1], generator)
    moved = float((after.augmented - after.clean).square().mean().sqrt())
    return Damage(
        distortion,
        rigid_residual(before, after.clean),
        float(sliced_wasserstein(before, after.clean, directions)) / spread if keeps_width else None,
        scale,
        moved / max(_spread(after.clean), torch.finfo().tiny),
        *(() if head is None else accuracies(head, after)),
    )


@torch.no_grad()
def adapted(adapter: nn.Module, features: Features) -> Features:
    clean, *augmented = (_run(adapter, view) for view in (features.clean, *features.augmented))
    return Features(clean, torch.stack(augmented), features.labels)


@torch.no_grad()
def accuracies(head: Head, features: Features) -> tuple[float, float]:
    """On the clean samples and on the augmented ones, of those that have a class."""
    if features.labels is None or not (features.labels >= 0).any():
        raise PMHError("`head`: its accuracy needs labels. Extract the features from batches (x, y) with classes y.")
    known, correct = features.labels >= 0, []
    for view in (features.clean, *features.augmented):
        scores = _run(head, view[known])
        if scores.ndim != 2 or scores.shape[1] < 2:
            raise PMHError(f"`head`: it gave shape {tuple(scores.shape)}, but it must give the shape (batch, classes).")
        correct.append((scores.argmax(dim=1) == features.labels[known]).double())
    return float(correct[0].mean()), float(torch.stack(correct[1:]).mean())


def distance_distortion(before: Tensor, after: Tensor) -> tuple[float, float]:
    """min over s of ‖s·d′ − d‖ / ‖d‖, for the distances d and d′ between all pairs of samples; and ‖d′‖ / ‖d‖."""
    old, new = (torch.cdist(centred, centred).fill_diagonal_(0).flatten() for centred in map(_centred, (before, after)))
    best = old @ new / (new @ new).clamp_min(torch.finfo(new.dtype).tiny)
    return float((best * new - old).norm() / old.norm()), float(new.norm() / old.norm())


def rigid_residual(before: Tensor, after: Tensor) -> float:
    """min over orthogonal R of ‖Z′R − Z‖ / ‖Z‖, for centred Z and Z′. Narrower features count as padded with zeros."""
    old, new = _centred(before), _centred(after)
    squared = old.square().sum() + new.square().sum() - 2 * torch.linalg.svdvals(new.T @ old).sum()
    return float(squared.clamp_min(0).sqrt() / old.norm())


def _centred(x: Tensor) -> Tensor:
    return x.double() - x.double().mean(dim=0)


def _spread(x: Tensor) -> float:
    """The root mean variance of a coordinate, which is also that of a random direction."""
    return float(_centred(x).square().mean().sqrt())


def _run(function: Head, x: Tensor) -> Tensor:
    is_module = isinstance(function, nn.Module)
    like = next(function.parameters(), x) if isinstance(function, nn.Module) else x
    with in_eval_mode(function) if is_module else nullcontext():  # type: ignore[arg-type]
        return function(x.to(like)).float().cpu()
