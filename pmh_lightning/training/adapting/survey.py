"""A look at some of the deployment's samples, now and then, which says how often to draw each and how they differ."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor

from pmh_lightning._batches.labels import find_labels
from pmh_lightning._batches.loaders import Indexed
from pmh_lightning._engine import DryRun, Predictions
from pmh_lightning._probing.guesses import class_logits
from pmh_lightning.training.adapting.rebalancing import rebalancing_weights
from pmh_lightning.training.adapting.restyling import StyleGap, statistics_along
from pmh_lightning.training.unlabelled import require_finite

_SOURCE_SAMPLES, _MOST_TARGETS = 128, 16


@dataclass(frozen=True)
class Survey:
    """Until the next survey, steps draw from these ``rows`` of the deployment, by their ``weights``."""

    rows: Tensor
    weights: Tensor
    gap: StyleGap | None


@dataclass(frozen=True)
class Surveyor:
    """It compares the domains' styles if there is a ``style_dim``, and guesses classes if there are ``predictions``."""

    samples: Indexed
    batch_size: int
    style_dim: int | None
    predictions: Predictions | None
    #: Whether the gap leaves out what the source's targets explain, for want of rebalancing.
    spares_targets: bool

    def survey(
        self, dry_run: DryRun, drawn: Any, count: int, source_shares: Tensor | None, generator: Generator
    ) -> Survey:
        """The batch ``drawn`` by the last survey gives the deployment's statistics, since running ones lag."""
        rows = torch.randperm(len(self.samples.dataset), generator=generator)[:count]
        weights = torch.ones(len(rows))
        if self.predictions is None and self.style_dim is None:
            return Survey(rows, weights, None)
        statistics: list[Tensor] = []
        with dry_run.steady(drawn):
            as_deployed = as_source = self._logits(dry_run, rows, statistics)
            ours, targets = self._of_source(dry_run, generator) if self.style_dim is not None else ([], None)
        if source_shares is not None and as_deployed is not None:
            if any(layer.training for layer in dry_run.discover().batch_norms):
                with dry_run.steady():
                    as_source = self._logits(dry_run, rows, None)
            assert as_source is not None
            weights = rebalancing_weights(as_deployed, as_source, source_shares.cpu())
        return Survey(rows, weights, self._gap(ours, statistics, weights, targets))

    def _logits(self, dry_run: DryRun, rows: Tensor, statistics: list[Tensor] | None) -> Tensor | None:
        """None unless there is a guess for each row. The batches' ``statistics`` are noted on the way."""
        logits = []
        for batch in self._batches(dry_run, self.samples, rows):
            if statistics is not None:
                statistics.extend(self._statistics(dry_run, batch))
            if self.predictions is not None:
                logits.append(class_logits(self.predictions, dry_run, batch).detach())
                require_finite(logits[-1], batch)
        return torch.cat(logits).cpu() if sum(map(len, logits)) == len(rows) else None

    def _batches(self, dry_run: DryRun, samples: Indexed, rows: Tensor) -> Iterator[Any]:
        for part in rows.tensor_split(max(len(rows) // self.batch_size, 1)):
            yield dry_run.prepared(samples.batch(part))

    def _statistics(self, dry_run: DryRun, batch: Any) -> Iterator[Tensor]:
        """Nothing, if the step skips this batch."""
        if self.style_dim is not None and (reading := dry_run.try_to_read(batch)) is not None:
            yield statistics_along(reading[0], self.style_dim, reading[1])

    def _of_source(self, dry_run: DryRun, generator: Generator) -> tuple[list[Tensor], Tensor | None]:
        """The statistics of some training batches and, if they are to be spared, their samples' targets."""
        batches: Iterable[Any] = [dry_run.batch]
        if (source := dry_run.loop.training_rows()) is not None:
            rows = torch.randperm(len(source.dataset), generator=generator)[:_SOURCE_SAMPLES]
            batches = self._batches(dry_run, source, rows)
        statistics, targets = [], []
        for batch in batches:
            for found in self._statistics(dry_run, batch):
                statistics.append(found)
                if self.spares_targets and (y := find_labels(batch)) is not None and y.shape[:1] == found.shape[:1]:
                    targets.append(_few_numbers(y))
        are_alike = len(targets) == len(statistics) and len({y.shape[1] for y in targets}) == 1
        return statistics, torch.cat(targets) if are_alike else None

    def _gap(
        self, ours: list[Tensor], theirs: list[Tensor], weights: Tensor, targets: Tensor | None
    ) -> StyleGap | None:
        if self.style_dim is None or not (ours and theirs) or len({x.shape[1:] for x in (*ours, *theirs)}) != 1:
            return None
        every = torch.cat(theirs)
        weights = weights if len(weights) == len(every) else torch.ones(len(every))  # a sample may hold several views
        return StyleGap.between(self.style_dim, torch.cat(ours), every, weights.to(every), targets)


def _few_numbers(targets: Tensor) -> Tensor:
    """A row for each sample. A map or a sequence, whose size may vary from batch to batch, gives its mean."""
    rows = targets.reshape(len(targets), -1)
    return rows if targets.ndim <= 2 and rows.shape[1] <= _MOST_TARGETS else rows.float().nanmean(dim=1, keepdim=True)
