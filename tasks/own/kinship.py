"""Which samples must not stand on both sides of a split: copies, and those of one patient, site or the like."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from pmh_lightning._inputs.notes import note

_FEWEST_DISTINCT = 20


@dataclass(frozen=True)
class Kinship:
    """A group's number for each sample of each side, and which samples of the deployment are copies of the source's."""

    source: Tensor
    deployment: Tensor
    is_from_source: Tensor
    #: Whether the user named the groups, of which there may be too few to split each class on its own.
    is_named: bool = False

    @staticmethod
    def none(source_rows: int, deployment_rows: int) -> "Kinship":
        is_from_source = torch.zeros(deployment_rows, dtype=torch.bool)
        return Kinship(torch.arange(source_rows), torch.arange(deployment_rows), is_from_source)

    @staticmethod
    def of_copies(contents: np.ndarray, source_rows: int, chance: float = 0.0) -> "Kinship":
        """``contents`` is equal for equal samples, of the source and then the deployment.

        ``chance`` is that of two unrelated samples being equal. Samples that repeat no more than it explains, as
        answers to a few questions do, are no copies: the deployment will repeat them too.
        """
        groups = torch.from_numpy(pd.factorize(contents)[0])
        source, deployment, counts = groups[:source_rows], groups[source_rows:], groups.bincount().double()
        if len(counts) == len(groups):
            return Kinship.none(len(source), len(deployment))
        equal_pairs = float((counts * (counts - 1)).sum()) / (len(groups) * (len(groups) - 1))
        if len(source.unique()) < _FEWEST_DISTINCT or equal_pairs < 2 * chance:
            note(
                f"Only {len(counts):,} of the {len(groups):,} samples differ. With so few possible samples, identical "
                "ones are taken for separate samples, and may be both trained and tested on."
            )
            return Kinship.none(len(source), len(deployment))
        for name, side in (("source", source), ("deployment", deployment)):
            if copies := len(side) - len(side.unique()):
                note(f"{copies:,} samples of the {name} are copies of others. Copies stay on one side of each split.")
        if (is_from_source := torch.isin(deployment, source)).any():
            note(
                f"{int(is_from_source.sum()):,} samples of the deployment are copies of the source's, so they are not "
                "scored."
            )
        return Kinship(source, deployment, is_from_source)

    def joined_by(self, source: np.ndarray, deployment: np.ndarray | None) -> "Kinship":
        """Samples that share a number there are of one group too. A negative number joins none."""
        second = self.deployment if deployment is None else _joined(self.deployment.numpy(), deployment)
        return Kinship(_joined(self.source.numpy(), source), second, self.is_from_source, is_named=True)


def _joined(groups: np.ndarray, others: np.ndarray) -> Tensor:
    first, is_given = groups.max() + 1, others >= 0
    nodes = first + others.max() + 1
    links = coo_array((np.ones(is_given.sum()), (groups[is_given], first + others[is_given])), shape=(nodes, nodes))
    return torch.from_numpy(connected_components(links, directed=False)[1][groups]).long()
