"""Turns each ``Estimated`` in a nuisance into an estimate, during ``fit``."""

import copy
import hashlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from pmh_lightning._batches.labels import find_labels
from pmh_lightning._batches.pooling import pooled
from pmh_lightning._batches.reading import Rows, items
from pmh_lightning._engine import DryRun, Predictions
from pmh_lightning._probing.guesses import class_logits
from pmh_lightning._probing.site_samples import NoLabelledRows, labelled_rows
from pmh_lightning.errors import PMHError, PMHWarning
from pmh_lightning.estimate import PGD, Estimated, allocate, resized
from pmh_lightning.estimate.checks import warning_about
from pmh_lightning.estimate.rows import OfWholeBatch
from pmh_lightning.estimate.signal import are_classes
from pmh_lightning.estimate.sketch import Sketch
from pmh_lightning.estimate.spectrum import TooFewDirections, principal_subspace
from pmh_lightning.nuisance import Nuisance, PerPosition, Subspace, Sum
from pmh_lightning.nuisance.base import Placement, innermost, map_innermost
from pmh_lightning.nuisance.files import as_plain, from_plain
from pmh_lightning.nuisance.placed import map_placements, placements
from pmh_lightning.nuisance.scaled import scaled
from pmh_lightning.randomness import forked, generator_for

_FROM_THE_MODEL = ("attacks", "class_moves")
_MOST_REMEMBERED = 3


class Estimation:
    """Every rank does the work, since a pass may need them all, and every rank then takes the first one's result."""

    def __init__(self, nuisance: Nuisance) -> None:
        self._nuisance = nuisance
        self.wanted = [
            (p.layer, part) for p in placements(nuisance) for part in _parts(p) if isinstance(part, Estimated)
        ]
        if len(self.wanted) < sum(isinstance(part, Estimated) for part in innermost(nuisance)):
            raise PMHError(
                "`nuisance`: Estimated works in the units and shape of the place where δ is added, so it cannot be "
                "inside InPixels or PerPosition. Leave those out. For a nuisance of each position, pass `dim` to "
                "Estimated."
            )
        #: For each of ``wanted``, the epoch in which it was made, and the estimate.
        self._found: list[tuple[int, Nuisance]] = []

    @property
    def result(self) -> Nuisance | None:
        """The nuisance with its estimates filled in, once there are any."""
        if not self._found:
            return None if self.wanted else self._nuisance
        found = iter(self._found)

        def filled(place: Placement) -> Nuisance:
            parts = [next(found)[1] if isinstance(part, Estimated) else part for part in _parts(place)]
            return parts[0] if len(parts) == 1 else Sum(parts)

        return map_placements(self._nuisance, filled)

    def is_due(self, epoch: int) -> bool:
        return any(self._is_stale(index, epoch) for index in range(len(self.wanted)))

    def update(self, dry_run: DryRun, seed: int, *, model_has_changed: bool = False, warns: bool = False) -> None:
        """Make the estimates that are due and, if ``model_has_changed``, those that depend on its weights."""
        epoch, found = dry_run.loop.epoch, []
        for index, (layer, wanted) in enumerate(self.wanted):
            depends_on_model = wanted.method in _FROM_THE_MODEL or dry_run.discover().sites[layer].module is not None
            if not (self._is_stale(index, epoch) or (model_has_changed and depends_on_model)):
                found.append(self._found[index])
                continue
            estimate = _at_a_possible_rank(wanted, _Values(dry_run, layer, wanted.dim), seed)
            found.append((epoch, from_plain(dry_run.loop.broadcast(as_plain(estimate)))))
            if not self._found:
                rank_zero_info(f"Estimated at {dry_run.discover().sites[layer]}, from {wanted.method}: {estimate!r}.")
            if warns and (warning := warning_about(estimate)):
                warnings.warn(warning, PMHWarning, stacklevel=1)
                warns = False
        self._found = found

    def state_dict(self) -> list[Any]:
        return as_plain(self._found)

    def load_state_dict(self, state: list[Any]) -> None:
        """A state with another number of estimates is left out, and so they are made again."""
        self._found = (
            [(epoch, estimate) for epoch, estimate in from_plain(state)] if len(state) == len(self.wanted) else []
        )

    def _is_stale(self, index: int, epoch: int) -> bool:
        refresh = self.wanted[index][1].refresh
        return not self._found or (refresh is not None and epoch >= self._found[index][0] + refresh)


def _parts(place: Placement) -> list[Nuisance]:
    return place.nuisance.parts if isinstance(place.nuisance, Sum) else [place.nuisance]


@dataclass(frozen=True)
class _Values(OfWholeBatch):
    """From a loader's batch to the tensor that δ would be added to."""

    dry_run: DryRun
    layer: str | None
    dim: int | None

    def __call__(self, batch: Any) -> Tensor:
        return self.pooled(*self.dry_run.read(self.dry_run.prepared(batch), self.layer))

    def pooled(self, x: Tensor, tokens: Tensor | None) -> Tensor:
        return x if self.dim is None else pooled(x.float(), [self.dim], tokens)


def _at_a_possible_rank(wanted: Estimated, values: _Values, seed: int) -> Nuisance:
    """A search chooses a rank on one seed's samples, and another seed's may span fewer directions."""
    try:
        with forked(values.dry_run.device, seed):
            return _remembered(wanted, values, seed)
    except TooFewDirections as error:
        if not wanted._takes_lower_rank:
            raise
        found = error.found
    warnings.warn(
        f"The estimate has rank {found}, not {wanted.rank}, because the data spans no more directions.",
        PMHWarning,
        stacklevel=1,
    )
    return _at_a_possible_rank(cast(Estimated, resized(wanted, rank=found)), values, seed)


def remembering(nuisance: Nuisance) -> Nuisance:
    """A copy for runs that share their data, in which a run reuses an estimate that it would only make again."""

    def change(part: Nuisance) -> Nuisance:
        if isinstance(part, Estimated) and part.method not in (*_FROM_THE_MODEL, "tokens"):
            part = copy.copy(part)
            part._made = {}
        return part

    return map_innermost(nuisance, change)


def _remembered(wanted: Estimated, values: _Values, seed: int) -> Nuisance:
    loop, made = values.dry_run.loop, wanted._made
    if made is None or loop.world_size > 1 or (rows := loop.training_rows()) is None:
        return _estimate(wanted, values, seed)
    # If any weights lie before the place of δ, then other weights give other values for these samples.
    with values.dry_run.steady():
        probe = values(rows.batch(torch.arange(min(2, len(rows.dataset)))))
    digest = hashlib.sha256(probe.cpu().double().numpy().tobytes()).digest()
    if (key := (digest, seed, values.layer, wanted.rank, wanted._sigma)) not in made:
        made[key] = _estimate(wanted, values, seed)
    made[key] = made.pop(key)
    if len(made) > _MOST_REMEMBERED:
        del made[next(iter(made))]
    return made[key]


def _estimate(wanted: Estimated, values: _Values, seed: int) -> Nuisance:
    dry_run, options = values.dry_run, dict(wanted.options)
    if wanted.method != "noise":
        options["rank"] = wanted.rank
    with dry_run.steady():
        if wanted.method == "tokens":
            options["classes"] = dry_run.loop.named_source("classes", options["classes"])
            estimate = wanted._estimator(dry_run.discover().sites[values.layer].module, **options)
        elif wanted.method == "attacks":
            sketch = Sketch(wanted.rank)
            for delta in _attacks(
                values, _data(wanted, dry_run, seed)[0], options["attack"], options.get("seed", seed)
            ):
                sketch.add(delta.float().cpu())
            estimate = principal_subspace(sketch)
        elif wanted.method == "class_moves":
            source, target = _data(wanted, dry_run, seed)
            sides = _with_classes(values, "source", source), _with_classes(values, "target", target)
            estimate = wanted._estimator(*sides, **options)
        else:
            estimate = wanted._estimator(*_data(wanted, dry_run, seed), features=values, **options)
    if wanted.dim is not None:
        estimate = PerPosition(estimate, wanted.dim, shared=True)
    if wanted.allocation != "proportional":
        estimate = _allocated(estimate, wanted, values, seed)
    return estimate if wanted._sigma == 1 else scaled(estimate, wanted._sigma)


def _data(wanted: Estimated, dry_run: DryRun, seed: int) -> list[Rows]:
    """The estimator's leading arguments."""

    def resolved(argument: str, given: Rows) -> Rows:
        if not (isinstance(given, str) and given == "train"):
            return dry_run.loop.named_source(argument, given)
        if (rows := dry_run.loop.training_rows()) is None:
            raise PMHError(
                f"`{argument}`: training samples can be drawn only from one DataLoader over an indexed data set. Pass "
                f"some of them as `{argument}`."
            )
        return (
            rows.in_order() if wanted._is_paired else rows.sample(wanted.rows, generator_for("cpu", seed, "estimate"))
        )

    source = resolved("source", wanted.source)
    if wanted.target is None:
        return [source]
    target = resolved("target", wanted.target)
    if wanted.method not in ("rewrites", "environments"):
        return [source, target]
    targets = [resolved("target", one) for one in (target if isinstance(target, list) else [target])]
    return [source, targets] if wanted.method == "rewrites" else [[source, *targets]]


def _with_classes(values: _Values, name: str, rows: Rows) -> Iterator[tuple[Tensor, Tensor]]:
    """Each batch's values and classes, of which the model guesses those that are missing or negative."""
    dry_run, predictions = values.dry_run, Predictions(values.dry_run.module, None)
    for raw in items(name, rows):
        batch, labels = dry_run.prepared(raw), find_labels(raw)
        if labels is not None and labels.is_floating_point() and not are_classes(labels):
            raise PMHError(
                f"`{name}`: `method='class_moves'` needs classes, but these labels are real numbers. Use "
                "`method='domains'`."
            )
        if labels is None or (labels < 0).any():
            guesses = class_logits(predictions, dry_run, batch).argmax(dim=1).cpu()
            labels = guesses if labels is None else torch.where(labels.flatten() < 0, guesses, labels.flatten())
        yield values.pooled(*dry_run.read(batch, values.layer)).cpu(), labels


def _attacks(values: _Values, source: Rows, attack: PGD, seed: int) -> Iterator[Tensor]:
    dry_run = values.dry_run
    if not isinstance(attack, PGD):
        raise PMHError(f"`options`: 'attack' is a {type(attack).__name__}. Give a `pmh_lightning.estimate.PGD`.")
    generator = generator_for(dry_run.device, seed, "attack")
    for raw in items("source", source):
        batch = dry_run.prepared(raw)
        x, tokens = dry_run.read(batch, values.layer)
        attack.check(x)
        yield values.pooled(attack.delta(dry_run.loss_by_delta(batch, values.layer), x, generator), tokens)


def _allocated(estimate: Nuisance, wanted: Estimated, values: _Values, seed: int) -> Nuisance:
    data = None
    if wanted.allocation == "cube_root":
        try:
            rows = labelled_rows(values.dry_run, replace(placements(estimate)[0], layer=values.layer), seed)
        except NoLabelledRows as error:
            raise PMHError(
                f"`allocation='cube_root'` cannot fit a predictor: {error}. Use another `allocation`."
            ) from None
        data = rows.x, rows.y
    return map_innermost(estimate, lambda part: allocate(cast(Subspace, part), wanted.allocation, data=data))
