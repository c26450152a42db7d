"""A look at some of the deployment's samples, now and then, which says how often to draw each of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor

from pmh_lightning._batches.loaders import Indexed
from pmh_lightning._engine import DryRun, Edit, Predictions
from pmh_lightning._probing.guesses import class_logits
from pmh_lightning.estimate.shares import likeliest_shares
from pmh_lightning.training.adapting.restyling import Styles, statistics_along
from pmh_lightning.training.unlabelled import require_finite

#: No sample is drawn over this many times as often as the median one, nor as rarely. A shift can pass for other shares.
_MOST_WEIGHT = 20
#: The agreement between the guesses under both domains' statistics, at a clear shift and at none.
_AGREEMENTS = (0.7, 0.88)
_SAMPLES_COMPARED, _NEW_COMPARISONS_SHARE = 128, 0.3
_MOST_STYLES = 256


@dataclass(frozen=True)
class Survey:
    """Until the next survey, steps draw from these ``rows`` of the deployment, by their ``weights``."""

    rows: Tensor
    weights: Tensor
    #: From 0, if other class shares alone explain the samples, to 1, if their inputs have clearly shifted. It is None
    #: until guesses under both domains' BatchNorm statistics have been compared.
    shift: float | None
    styles: Styles | None


@dataclass(frozen=True)
class Surveyor:
    """It reads the inputs' statistics if there is a ``style_dim``, and guesses classes if there are ``predictions``."""

    samples: Indexed
    batch_size: int
    style_dim: int | None
    predictions: Predictions | None

    def survey(
        self, dry_run: DryRun, count: int, source_shares: Tensor | None, shift: float | None, generator: Generator
    ) -> Survey:
        """The first guesses take the source's BatchNorm statistics, since its own would even out any deployment.

        ``shift`` is that of the last survey.
        """
        rows = torch.randperm(len(self.samples.dataset), generator=generator)[:count]
        statistics: list[Tensor] = []
        logits: list[Tensor] = []

        def read(x: Tensor) -> Tensor:
            assert self.style_dim is not None
            statistics.append(statistics_along(x.detach(), self.style_dim))
            return x

        with dry_run.steady():
            for batch in self._batches(dry_run, rows):
                if self.predictions is not None:
                    edits = [] if self.style_dim is None else [Edit(read)]
                    logits.append(class_logits(self.predictions, dry_run, batch, edits).detach())
                    require_finite(logits[-1], batch)
                elif self.style_dim is not None and (reading := dry_run.try_to_read(batch)) is not None:
                    read(reading[0])
        weights = torch.ones(len(rows))
        if source_shares is not None and sum(map(len, logits)) == len(rows):
            every = torch.cat(logits).cpu()
            weights = weights_towards(source_shares.cpu(), every)
            if any(layer.training for layer in dry_run.discover().batch_norms):
                drawn = weights.multinomial(max(_SAMPLES_COMPARED, self.batch_size), True, generator=generator)
                seen = self._shift(dry_run, rows[drawn], every[drawn].argmax(dim=1))
                shift = seen if shift is None else shift + _NEW_COMPARISONS_SHARE * (seen - shift)
            if shift:  # which throws those guesses off
                own = weights_towards(source_shares.cpu(), self._logits(dry_run, rows))
                weights = weights ** (1 - shift) * own**shift
        return Survey(rows, weights, shift, self._styles(statistics, weights, generator))

    def _shift(self, dry_run: DryRun, rows: Tensor, guesses: Tensor) -> float:
        """If only the class shares differ, these rebalanced samples keep their classes under their own statistics."""
        agreement = (self._logits(dry_run, rows).argmax(dim=1) == guesses).float().mean()
        shifted, unshifted = _AGREEMENTS
        return float(((unshifted - agreement) / (unshifted - shifted)).clamp(0, 1))

    def _logits(self, dry_run: DryRun, rows: Tensor) -> Tensor:
        assert self.predictions is not None
        batches = self._batches(dry_run, rows)
        return torch.cat([class_logits(self.predictions, dry_run, batch).detach() for batch in batches]).cpu()

    def _batches(self, dry_run: DryRun, rows: Tensor) -> Iterator[Any]:
        for part in rows.tensor_split(max(len(rows) // self.batch_size, 1)):
            yield dry_run.prepared(self.samples.batch(part))

    def _styles(self, statistics: list[Tensor], weights: Tensor, generator: Generator) -> Styles | None:
        if self.style_dim is None or len({x.shape[1:] for x in statistics}) != 1:
            return None
        every = torch.cat(statistics)
        weights = weights if len(weights) == len(every) else torch.ones(len(every))  # a sample may hold several views
        return Styles(self.style_dim, every[weights.multinomial(_MOST_STYLES, True, generator=generator)])


def weights_towards(source_shares: Tensor, logits: Tensor) -> Tensor:
    """Each sample's density in the source over that in the deployment, if only the class shares differ."""
    if not (logits.isfinite().all() and source_shares.isfinite().all()):  # training has diverged
        return torch.ones(len(logits))
    prior = source_shares.double().clamp_min(1e-6)
    weights = 1 / (logits.double().softmax(dim=1) @ (likeliest_shares(logits, prior) / prior))
    return (weights / weights.median()).clamp(1 / _MOST_WEIGHT, _MOST_WEIGHT).float()
