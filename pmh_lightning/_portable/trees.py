"""Boosted decision trees as tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pmh_lightning._portable.stages import Stage

#: How many pairs of a sample and a tree are followed at once. So few stay in the processor's cache.
_MOST_PATHS = 2**16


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

    @classmethod
    def of_boosting(cls, model: Any) -> "Trees":
        """The trees of a fitted ``HistGradientBoosting`` model, without the constant that it starts from."""
        trees = [tree.nodes for one_round in model._predictors for tree in one_round]
        sizes = [len(nodes) for nodes in trees]
        roots, nodes = np.cumsum([0, *sizes[:-1]]), np.concatenate(trees)
        own, first = np.arange(len(nodes)), np.repeat(roots, sizes)
        left, right = (np.where(nodes["is_leaf"], own, first + nodes[side]) for side in ("left", "right"))
        # Rounded down, a threshold parts float32 values exactly as it did in float64.
        threshold = nodes["num_threshold"].astype(np.float32)
        threshold = np.where(threshold > nodes["num_threshold"], np.nextafter(threshold, -np.inf), threshold)
        arrays = (
            roots.reshape(len(model._predictors), -1),
            nodes["feature_idx"].astype(np.int64),
            threshold,
            left,
            right,
            nodes["value"].astype(np.float32),
        )
        arguments: list[Any] = [*map(torch.from_numpy, arrays), int(nodes["depth"].max())]
        return cls(*arguments)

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
