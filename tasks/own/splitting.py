"""Splits that are the same whatever the run's seed, and that keep related samples together."""

from collections.abc import Sequence

import torch
from torch import Tensor

HELD_OUT = 0.15


def split(
    is_taken: Tensor, shares: Sequence[float], groups: Tensor, classes: Tensor | None = None, at_least: int = 0
) -> list[Tensor]:
    """Of the samples that are taken, those that are left, and then each share of them.

    The samples of one of the ``groups`` stay together, and count as one. With ``classes``, the shares are of each
    class. Each part is shuffled, so that its first batch has every class.
    """
    order = torch.randperm(len(is_taken), generator=torch.Generator().manual_seed(0))
    order = order[is_taken[order]]
    group, positions = groups[order].unique(return_inverse=True)[1], torch.arange(len(order))
    first = torch.full_like(order, len(order)).scatter_reduce(0, group, positions, "amin")
    leaders = positions[first[group] == positions]
    of_leaders = torch.zeros_like(leaders) if classes is None else classes[order[leaders]]
    part_of_group = torch.zeros_like(order)
    for alike in leaders[of_leaders.argsort(stable=True)].split(of_leaders.unique(return_counts=True)[1].tolist()):
        counts = [max(int(share * len(alike)), at_least) for share in shares]
        sizes = torch.tensor([len(alike) - sum(counts), *counts])
        part_of_group[group[alike]] = torch.arange(len(sizes)).repeat_interleave(sizes)
    return [order[part_of_group[group] == part] for part in range(len(shares) + 1)]
