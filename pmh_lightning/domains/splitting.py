"""Which samples of a source and a deployment are learnt from, and which are scored."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pmh_lightning.domains.groups import HELD_OUT, Groups, split
from pmh_lightning.domains.labels import Labels, has_label, unlabelled
from pmh_lightning.domains.reading import Reading
from pmh_lightning.errors import PMHError, listed, note

_FEWEST_DEPLOYMENT_ROWS = 8
_FEWEST_LABELS_TO_SCORE = 12
_FEWEST_NAMED_GROUPS = 3


@dataclass(frozen=True)
class SplitReading:
    """A reading with its splits, as rows of the source and of the deployment. ``scored`` is empty without labels."""

    reading: Reading
    train: Tensor
    val: Tensor
    test: Tensor
    pool: Tensor
    scored: list[Tensor]
    #: The deployment's, less those that must not be learnt.
    labels: Tensor


@dataclass(frozen=True)
class Splitter:
    """The paths are for messages. The shares are those of the DataModule's arguments."""

    source: Path
    deployment: Path
    pool_share: float
    train_share: float | None

    def split(self, reading: Reading, frozen: Mapping[str, Any] | None, is_predicting: bool) -> SplitReading:
        train, val, test = self._split_source(reading.labels, reading.groups)
        reading.learn_from(train, frozen)
        # The label of a copy would give away that of the source's sample, which may be scored.
        labels = reading.labels.deployment
        labels = torch.where(reading.groups.is_from_source, unlabelled(len(labels), labels), labels)
        if is_predicting:  # of any samples, however few
            return SplitReading(reading, train, val, test, torch.arange(len(labels)), [], labels)
        self._check_deployment(reading.labels)
        pool, *scored = self._split_deployment(reading, labels, [train, val, test])
        if not scored:  # no sample is set aside, so these labels would leak into the clean score
            is_held_out = torch.isin(reading.groups.deployment, reading.groups.source[torch.cat([val, test])])
            labels = torch.where(is_held_out, unlabelled(len(labels), labels), labels)
        return SplitReading(reading, train, val, test, pool, scored, labels)

    def _split_source(self, labels: Labels, groups: Groups) -> list[Tensor]:
        is_taken = has_label(labels.source)
        if groups.is_named and len(groups.source[is_taken].unique()) < _FEWEST_NAMED_GROUPS:
            raise PMHError(f"`group`: {self.source} has too few groups to split. Give {_FEWEST_NAMED_GROUPS} or more.")
        classes = None if labels.classes is None or groups.is_named else labels.source
        train, val, test = split(is_taken, [HELD_OUT, HELD_OUT], groups.source, classes, int(groups.is_named))
        if not len(val) or not len(test):
            raise PMHError(
                f"{self.source}: its classes have too few different samples each to set any aside. Give 7 or more of "
                "each class."
            )
        return [train, val, test]

    def _split_deployment(self, reading: Reading, labels: Tensor, of_source: list[Tensor]) -> list[Tensor]:
        """The pool and, if enough samples have labels, the validation and the test samples.

        A group that the source has too is in the same split on both sides, and one with a paired sample is learnt from.
        """
        groups, is_usable = reading.groups.deployment, ~reading.labels.is_foreign
        in_train, in_val, in_test = (torch.isin(groups, reading.groups.source[rows]) for rows in of_source)
        is_paired = torch.isin(groups, groups[reading.is_paired])
        is_scorable = has_label(labels) & ~in_train & ~is_paired
        for is_lost, why in ((in_train, "of a group that the source trains on"), (is_paired, "among the pairs")):
            lost = int((is_lost & has_label(labels)).sum())
            if lost:
                note(f"{lost:,} samples of the deployment are {why}, so they are not scored.")
        is_free = is_scorable & ~in_val & ~in_test
        known = int(is_scorable.sum())
        pooled = self._pooled_share(known, int(is_usable.sum()))
        is_by_class = reading.labels.classes is not None and (self.train_share is not None or known < is_usable.sum())
        test, val, pool = split(is_free, [(1 - pooled) / 3, pooled], groups, labels if is_by_class else None)
        val = torch.cat([val, (is_scorable & in_val).nonzero()[:, 0]])
        test = torch.cat([test, (is_scorable & in_test).nonzero()[:, 0]])
        if known * (1 - (self.train_share or 0)) < _FEWEST_LABELS_TO_SCORE or not len(val) or not len(test):
            how_many = f"only {known} labelled samples to score on, too few" if known else "no labels to score on"
            note(f"The deployment has {how_many}, so the accuracy there is unknown.")
            return [is_usable.nonzero()[:, 0]]
        pool = torch.cat([(is_usable & ~is_scorable).nonzero()[:, 0], pool])
        present = set(labels.unique().tolist())
        absent = [name for index, name in enumerate(reading.labels.classes or ()) if index not in present]
        if absent:
            note(f"The deployment has no labelled sample of the classes {listed(absent)}.")
        note(
            f"Of the deployment's samples, {len(pool):,} are learnt from, {len(val):,} are for validation and "
            f"{len(test):,} are the test."
        )
        return [pool, val, test]

    def _pooled_share(self, labelled: int, usable: int) -> float:
        """Of the samples that could be scored. A few labels help much, so models get those that can be spared."""
        if self.train_share is not None:
            return self.train_share
        spare = 1 - _FEWEST_LABELS_TO_SCORE / max(labelled, 1)
        needed = (self.pool_share * usable - (usable - labelled)) / max(labelled, 1)
        return max(min(self.pool_share, spare), needed, 0)

    def _check_deployment(self, labels: Labels) -> None:
        if labels.foreign and not has_label(labels.deployment).any():
            raise PMHError(
                f"{self.deployment} has the classes {listed(labels.foreign)}, and {self.source} has "
                f"{listed(labels.classes or ())}. None is shared, so spell the classes alike on both sides."
            )
        if labels.foreign:
            note(
                f"Only the deployment has the classes {listed(labels.foreign)}. No model could predict them, so their "
                f"{labels.foreign.total()} samples are left out of the estimate and the scores."
            )
        usable = int((~labels.is_foreign).sum())
        if usable < _FEWEST_DEPLOYMENT_ROWS:
            raise PMHError(
                f"{self.deployment} has {usable} usable samples. An estimate of the shift needs "
                f"{_FEWEST_DEPLOYMENT_ROWS} at the very least, and a few hundred are better."
            )
