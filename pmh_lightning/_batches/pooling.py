"""Finds the features in a model's output, and averages them over positions."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pmh_lightning._batches.nested import tensors_in
from pmh_lightning.errors import PMHError


def first_features(value: Any, place: object) -> tuple[str, Tensor]:
    """The first floating-point tensor that has samples, which passes over the loss in a ``ModelOutput``."""
    for path, tensor in tensors_in(value):
        if _may_be_features(tensor):
            return path, tensor
    raise PMHError(f"There is no floating-point tensor in {place}. Choose a submodule that returns one.")


def feature_paths(value: Any) -> Iterator[str]:
    return (path for path, tensor in tensors_in(value) if _may_be_features(tensor))


def by_position(x: Tensor, dim: Sequence[int]) -> Tensor:
    """A batch as ``(batch, positions, *features)``."""
    dims, last = features_and_last(x, dim)
    return x.movedim(dims, last).reshape(len(x), -1, *(x.shape[d] for d in dims))


def pooled(x: Tensor, dim: Sequence[int], present: Tensor | None = None) -> Tensor:
    """The mean over positions, or over those where the mask ``present``, of shape ``(batch, positions)``, is true."""
    positions = by_position(x, dim)
    if present is None or present.shape != positions.shape[:2]:
        return positions.mean(dim=1)
    weights = present / present.sum(dim=1, keepdim=True).clamp_min(1)
    return torch.einsum("rp,rp...->r...", weights.to(x), positions)


def one_vector_a_row(features: Tensor, present: Tensor | None = None) -> Tensor:
    """The mean over any positions. A sequence has its features last, and a feature map second."""
    return features if features.ndim < 3 else pooled(features, [-1 if features.ndim == 3 else 1], present)


def features_and_last(x: Tensor, dim: Sequence[int]) -> tuple[list[int], list[int]]:
    dims = [d % x.ndim for d in dim if -x.ndim < d < x.ndim and d != 0]
    if not dims or len(set(dims)) != len(dim):
        raise PMHError(
            f"`dim`: got {list(dim)} for batches of shape {tuple(x.shape)}. Name the dimension that holds one "
            "position's features, which is not the first: -1 for tokens, 1 for channels."
        )
    return dims, list(range(x.ndim - len(dims), x.ndim))


def _may_be_features(x: Tensor) -> bool:
    return x.is_floating_point() and x.ndim > 0 and x.layout == torch.strided
