"""Related samples, such as copies or one patient's, and a split that never parts them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from pmh_lightning.errors import note

HELD_OUT = 0.15
_FEWEST_DISTINCT = 20


@dataclass(frozen=True)
class Groups:
    """A number for each sample of each side, which copies share, and so do the samples of one patient or the like."""

    source: Tensor
    deployment: Tensor
    #: Which samples of the deployment are copies of the source's.
    is_from_source: Tensor
    #: Whether the user named the groups, of which there may be too few to split each class on its own.
    is_named: bool = False

    @staticmethod
    def none(source_rows: int, deployment_rows: int) -> "Groups":
        source, deployment = torch.arange(source_rows + deployment_rows).split([source_rows, deployment_rows])
        return Groups(source, deployment, torch.zeros(deployment_rows, dtype=torch.bool))

    @staticmethod
    def of_copies(contents: np.ndarray, source_rows: int, chance: float = 0.0) -> "Groups":
        """``contents`` is equal for equal samples, of the source and then the deployment.

        ``chance`` is that of two unrelated samples being equal. Samples that repeat no more than it explains, as
        answers to a few questions do, are no copies: the deployment will repeat them too.
        """
        groups = torch.from_numpy(np.unique(contents, return_inverse=True)[1])
        source, deployment, counts = groups[:source_rows], groups[source_rows:], groups.bincount().double()
        if len(counts) == len(groups):
            return Groups.none(len(source), len(deployment))
        equal_pairs = float((counts * (counts - 1)).sum()) / (len(groups) * (len(groups) - 1))
        if len(source.unique()) < _FEWEST_DISTINCT or equal_pairs < 2 * chance:
            note(
                f"Only {len(counts):,} of the {len(groups):,} samples differ. With so few possible samples, identical "
                "ones are taken for separate samples, and may be both trained and tested on."
            )
            return Groups.none(len(source), len(deployment))
        for name, side in (("source", source), ("deployment", deployment)):
            copies = len(side) - len(side.unique())
            if copies:
                note(f"{copies:,} samples of the {name} are copies of others. Copies stay on one side of each split.")
        is_from_source = torch.isin(deployment, source)
        if is_from_source.any():
            note(
                f"{int(is_from_source.sum()):,} samples of the deployment are copies of the source's, so they are not "
                "scored."
            )
        return Groups(source, deployment, is_from_source)

    def joined_by(self, named: np.ndarray) -> "Groups":
        """Samples of either side that share a number in ``named`` are of one group too. A negative one joins none."""
        groups, is_given = torch.cat([self.source, self.deployment]).numpy(), named >= 0
        first = groups.max() + 1
        nodes = first + named.max() + 1
        links = coo_array((np.ones(is_given.sum()), (groups[is_given], first + named[is_given])), shape=(nodes, nodes))
        joined = torch.from_numpy(connected_components(links, directed=False)[1][groups]).long()
        return replace(self, source=joined[: len(self.source)], deployment=joined[len(self.source) :], is_named=True)


def split(
    is_taken: Tensor, shares: Sequence[float], groups: Tensor, classes: Tensor | None = None, at_least: int = 0
) -> list[Tensor]:
    """Of the samples that are taken, those that are left, and then each share of them.

    The samples of one of the ``groups`` stay together, and count as one. With ``classes``, the shares are of each
    class. Each part is shuffled, so that its first batch has every class.

    scikit-learn's ``StratifiedGroupKFold`` takes minutes for a million groups, and its other splitters keep either
    the groups or the classes. A checkpoint also relies on getting the same rows under every version of every library.
    """
    order = torch.randperm(len(is_taken), generator=torch.Generator().manual_seed(0))
    order = order[is_taken[order]]
    _, first_of_group, group = np.unique(groups[order].numpy(), return_index=True, return_inverse=True)
    leaders = np.sort(first_of_group)
    class_of_leader = np.zeros(len(leaders)) if classes is None else classes[order[leaders]].numpy()
    part_of_group = np.zeros(len(leaders), dtype=int)
    for label in np.unique(class_of_leader):
        alike = leaders[class_of_leader == label]
        counts = [max(int(share * len(alike)), at_least) for share in shares]
        part_of_group[group[alike]] = np.repeat(range(len(shares) + 1), [len(alike) - sum(counts), *counts])
    return [order[part_of_group[group] == part] for part in range(len(shares) + 1)]
