"""Means and residuals by class or environment, from a stream of samples."""

from collections import Counter
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from pmh_lightning.estimate.sketch import FOLDS, SecondMoment, fold_of


class Residuals:
    """Turns n samples of a class into n − 1 uncorrelated ones whose outer products sum to the class's scatter matrix.

    Each is a sample's distance from the mean of the samples before it (Helmert's transform), so one pass is enough.
    """

    def __init__(self) -> None:
        self._sums: dict[int, Tensor] = {}
        self._counts: Counter[int] = Counter()

    def __call__(self, rows: Tensor, classes: Tensor | None = None) -> Tensor:
        classes = torch.zeros(len(rows), dtype=torch.int64) if classes is None else classes
        residuals = [rows[:0]]
        for label in classes.unique().tolist():
            own = rows[classes == label].flatten(1).double()
            before = self._counts[label] + torch.arange(len(own), dtype=torch.float64)[:, None]
            sums = own.cumsum(dim=0) + self._sums.get(label, 0)
            self._sums[label], self._counts[label] = sums[-1].clone(), self._counts[label] + len(own)
            scaled = (own * (before + 1) - sums) * (before * (before + 1)).rsqrt()
            residuals.append(scaled[before[:, 0] > 0].unflatten(1, rows.shape[1:]).to(rows.dtype))
        return torch.cat(residuals)


class Means:
    """The mean sample of each (group, class) in any of the folds, in O(groups · classes · d) memory."""

    def __init__(self) -> None:
        self.counts: dict[tuple[Hashable, int], Tensor] = {}
        self._sums: dict[tuple[Hashable, int], Tensor] = {}

    def add(self, rows: Tensor, group: Hashable, classes: Tensor | None) -> None:
        classes = torch.zeros(len(rows), dtype=torch.int64) if classes is None else classes
        for label in classes.unique().tolist():
            own, cell = rows[classes == label].flatten(1).double(), (group, label)
            if cell not in self.counts:
                self.counts[cell] = torch.zeros(FOLDS, dtype=torch.int64)
                self._sums[cell] = own.new_zeros(FOLDS, own.shape[1])
            folds = fold_of(self.counts[cell].sum() + torch.arange(len(own)))
            self._sums[cell].index_add_(0, folds, own)
            self.counts[cell] += folds.bincount(minlength=FOLDS)

    def groups_by_class(self) -> dict[int, list[Hashable]]:
        groups: dict[int, list[Hashable]] = {}
        for group, label in self.counts:
            groups.setdefault(label, []).append(group)
        return groups

    def count(self, group: Hashable, label: int) -> int:
        return int(self.counts[group, label].sum())

    def mean(self, group: Hashable, label: int, folds: Sequence[int] = range(FOLDS)) -> Tensor | None:
        count = self.counts[group, label][list(folds)].sum()
        return self._sums[group, label][list(folds)].sum(dim=0) / count if count else None

    def between_groups(self, folds: Sequence[int], *, unbiased: bool) -> list[SecondMoment]:
        """The covariance of the groups' means within each class, averaged over the classes that several share.

        If ``unbiased``, less what sampling alone gives, which is half the difference between two halves of the samples.
        """
        shared = {label: groups for label, groups in self.groups_by_class().items() if len(groups) > 1}
        sizes = {label: sum(self.count(group, label) for group in groups) for label, groups in shared.items()}
        middle, parts = len(folds) // 2, []
        for label, groups in shared.items():
            present = [group for group in groups if self.mean(group, label, folds) is not None]
            if len(present) < 2:
                continue
            weight = sizes[label] / sum(sizes.values()) / (len(present) - 1)
            means = torch.stack([mean for group in present if (mean := self.mean(group, label, folds)) is not None])
            parts.append(SecondMoment.of(Residuals()(means), weight))
            if unbiased:
                halves = [
                    [self.mean(group, label, half) for half in (folds[:middle], folds[middle:])] for group in present
                ]
                noise = [0 * means[0] if a is None or b is None else (a - b) / 2 for a, b in halves]
                parts.append(SecondMoment.of(Residuals()(torch.stack(noise)), -weight))
        return parts
