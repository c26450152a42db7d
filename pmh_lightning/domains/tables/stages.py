"""The stages that only models of tables have: those of a kernel model, and trees."""

import torch
from torch import Tensor
from torch.nn import functional as F

from pmh_lightning._storage.stages import Stage

#: How many pairs of a sample and a tree are followed at once. So few stay in the processor's cache.
_MOST_PATHS = 2**16


class SignedRoot(Stage):
    """Takes the root of the distance from ``origin``, with its sign, in the columns where ``is_bent`` is 1."""

    origin: Tensor
    is_bent: Tensor

    def __init__(self, origin: Tensor, is_bent: Tensor) -> None:
        super().__init__(origin=origin, is_bent=is_bent)

    def forward(self, x: Tensor) -> Tensor:
        distance = x - self.origin
        # Without the offset the slope at the origin is infinite, and rounding there would reach the prediction.
        return torch.where(self.is_bent > 0, distance / (distance.abs() + 1e-3).sqrt(), x)


class UnitLength(Stage):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=1)


class Similarities(Stage):
    """``exp(sharpness * (cosine - 1))`` between a sample and each of ``centres``, all of unit length."""

    centres: Tensor
    sharpness: float

    def __init__(self, centres: Tensor, sharpness: float) -> None:
        super().__init__(centres=centres, sharpness=sharpness)

    def forward(self, x: Tensor) -> Tensor:
        return (self.sharpness * (x @ self.centres.T - 1)).exp()


class RandomSimilarities(Similarities):
    """Its centres are drawn at random and are no training rows, so it may be exported."""


class Trees(Stage):
    """The sum of trees, whose nodes are numbered across all of them. A leaf is both of its own children.

    Args:
        roots: The first node of each tree, of shape ``(rounds, outputs)``.
        feature: The column that each node looks at.
        threshold: A row goes ``left`` if its value is at most this, and ``right`` if not.
        left: Each node's child.
        right: Each node's other child.
        value: What each leaf adds to its output.
        depth: The most steps from a root to a leaf.
    """

    roots: Tensor
    feature: Tensor
    threshold: Tensor
    left: Tensor
    right: Tensor
    value: Tensor
    depth: int

    def __init__(
        self, roots: Tensor, feature: Tensor, threshold: Tensor, left: Tensor, right: Tensor, value: Tensor, depth: int
    ) -> None:
        super().__init__(
            roots=roots, feature=feature, threshold=threshold, left=left, right=right, value=value, depth=depth
        )

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return self._summed(x)
        return torch.cat([self._summed(rows) for rows in x.split(max(_MOST_PATHS // self.roots.numel(), 1))])

    def _summed(self, x: Tensor) -> Tensor:
        # On flat tensors, index_select is several times as fast as indexing.
        rows, children = x.shape[0], torch.stack([self.right, self.left], dim=1).flatten()
        nodes = self.roots.flatten().repeat(rows)
        for _ in range(self.depth):
            values = x.gather(1, self.feature.index_select(0, nodes).view(rows, self.roots.numel())).flatten()
            nodes = children.index_select(0, 2 * nodes + (values <= self.threshold.index_select(0, nodes)))
        return self.value.index_select(0, nodes).view(rows, *self.roots.shape).sum(dim=1)
