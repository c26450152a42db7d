"""Batches of a ``SecondView`` in both views, and the Gaussian that stands in for it where a δ is needed."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.utils.data import TensorDataset

from pmh_lightning._batches.completion import with_view
from pmh_lightning._batches.loaders import Indexed
from pmh_lightning._batches.nested import cloned
from pmh_lightning._batches.pooling import pooled
from pmh_lightning._batches.reading import to_tensor
from pmh_lightning._engine import DryRun, Loop
from pmh_lightning._probing.estimation import Estimation
from pmh_lightning._probing.random_batches import RandomBatches
from pmh_lightning.errors import PMHError
from pmh_lightning.estimate import Estimated, from_pairs
from pmh_lightning.estimate.signal import MOST_NUMBERS
from pmh_lightning.nuisance import Nuisance, PerPosition, SecondView, Subspace
from pmh_lightning.nuisance.base import innermost
from pmh_lightning.nuisance.files import as_plain, from_plain
from pmh_lightning.nuisance.scaled import scaled
from pmh_lightning.nuisance.subspace import energy
from pmh_lightning.randomness import derive_seed, forked

_ROWS_FITTED, _MOST_BATCHES_FITTED = 512, 32


class ViewBatches:
    """Gives a batch in its first view and in its second, each as the step would get it."""

    def __init__(self, loop: Loop, view: SecondView) -> None:
        self._view, self._training_rows = view, loop.training_rows()
        self._pairs = None if view.pairs is None else RandomBatches(loop, "pairs", _pairs(loop, view), own_size=True)
        self._preparing: DryRun | None = None
        if view.fn is not None and self._training_rows is None:
            raise PMHError(
                "`fn`: samples can be drawn only from one DataLoader over an indexed data set. Put the second view "
                "into the batch and name it as `key`, or give `pairs`."
            )

    @property
    def have_labels(self) -> bool:
        return self._pairs is None

    def draw(self, dry_run: DryRun, seed: int, *, may_use_own_batch: bool = True) -> tuple[Any, Any]:
        view, rows, device = self._view, self._training_rows, dry_run.device
        if view.key is not None and (may_use_own_batch or rows is None):
            return dry_run.batch, with_view(dry_run.batch, view.key)
        self._preparing = self._preparing or dry_run  # each new one would load training samples again, as its template
        with forked(device, seed):
            raw = self._from_training(rows) if self._pairs is None and rows else self._from_pairs(dry_run, seed)
        prepared = []
        for batch in raw:
            with forked(device, seed):  # the transfer hooks may augment, and must treat both views alike
                prepared.append(self._preparing.prepared(batch))
        return prepared[0], prepared[-1] if view.key is None else with_view(prepared[0], view.key)

    def _from_training(self, rows: Indexed) -> list[Any]:
        samples = [rows.dataset[row] for row in torch.randperm(len(rows.dataset))[: rows.batch_size].tolist()]
        if (fn := self._view.fn) is None:
            return [rows.collate(samples)]
        changed = [fn(cloned(sample)) for sample in samples]
        if _form(changed[0]) != _form(samples[0]):
            raise PMHError(
                f"`fn`: it was given {_form(samples[0])} and returned {_form(changed[0])}. It must return the whole "
                "sample, with its label, in the form that the data set gives."
            )
        return [rows.collate(samples), rows.collate(changed)]

    def _from_pairs(self, dry_run: DryRun, seed: int) -> list[Any]:
        assert self._pairs is not None
        pair = self._pairs.drawn(dry_run.batch, dry_run.device, seed)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise PMHError(f"`pairs`: a batch of them is {_form(pair)}. Each must be (first view, second view).")
        return [(view,) if isinstance(dry_run.batch, tuple | list) else view for view in pair]


class ViewEstimation(Estimation):
    """Fits a Gaussian of the same energy to the views' differences, for the control arms and for measuring drift."""

    def __init__(self, view: SecondView) -> None:
        super().__init__(Estimated("pairs", target="train"))
        self._view = view

    def update(self, dry_run: DryRun, seed: int, *, model_has_changed: bool = False, **options: Any) -> None:
        site = dry_run.discover().sites[None]
        if self._found and not (model_has_changed and site.module is not None):
            return
        with dry_run.steady():
            estimate = _fitted(dry_run, ViewBatches(dry_run.loop, self._view), seed, site.module is not None)
        estimate = from_plain(dry_run.loop.broadcast(as_plain(estimate)))
        rank_zero_info(f"At {site}, the second view differs from the first by about {estimate!r}.")
        self._found = [(dry_run.loop.epoch, estimate)]


def estimation_of(nuisance: Nuisance) -> Estimation:
    if isinstance(nuisance, SecondView):
        return ViewEstimation(nuisance)
    if any(isinstance(part, SecondView) for part in innermost(nuisance)):
        raise PMHError("`nuisance`: a SecondView cannot be summed, wrapped or resized. Give it as it is.")
    return Estimation(nuisance)


def _fitted(dry_run: DryRun, batches: ViewBatches, seed: int, is_hidden: bool) -> Nuisance:
    readings: list[list[tuple[Tensor, Tensor | None]]] = []
    for index in range(_MOST_BATCHES_FITTED):
        pair = batches.draw(dry_run, derive_seed(seed, "view", index), may_use_own_batch=False)
        readings.append([(x.float().cpu(), cloned(tokens)) for x, tokens in map(dry_run.read, pair)])
        firsts = [first for (first, _), _ in readings]
        if sum(map(len, firsts)) >= _ROWS_FITTED or sum(x.numel() for x in firsts) >= MOST_NUMBERS:
            break
    x, tokens = readings[0][0]
    shapes = {side.shape[1:] for pair in readings for side, _ in pair}
    # Positions of the two views need not correspond, so sequences and maps of any size are averaged over them.
    is_sequence = x.ndim == 3 and (is_hidden or tokens is not None)
    dim = (-1 if x.ndim == 3 else 1) if x.ndim > 2 and (is_sequence or len(shapes) > 1) else None
    sides = [[x if dim is None else pooled(x, [dim], None if t is None else t.cpu()) for x, t in p] for p in readings]
    for first, second in sides:
        if first.shape != second.shape:
            raise PMHError(
                f"SecondView: the encoder is given the shape {tuple(first.shape)} for the first view and "
                f"{tuple(second.shape)} for the second. They may differ in length, but not in samples or in width."
            )
    if all(a.shape == b.shape and torch.equal(a, b) for (a, _), (b, _) in readings):
        raise PMHError(
            "SecondView: the encoder is given the same input for both views, so the penalty would do nothing. Check "
            "that the second view differs, and that it replaces the part of the batch that the step reads."
        )
    first, second = map(torch.cat, zip(*sides, strict=True))
    if torch.allclose(first, second, atol=1e-6 * float(first.abs().max())):  # the views differ in order alone
        subspace: Nuisance = Subspace(torch.ones_like(first[:1]), 0.0)
    else:
        found = from_pairs(first, second)
        subspace = scaled(found, math.sqrt(float((second - first).square().sum()) / len(first) / energy(found)))
    return subspace if dim is None else PerPosition(subspace, dim, shared=True)


def _pairs(loop: Loop, view: SecondView) -> Any:
    source = loop.named_source("pairs", view.pairs)
    if not (isinstance(source, tuple | list) and source and all(isinstance(x, Tensor | np.ndarray) for x in source)):
        return source
    if len(source) != 2 or len(source[0]) != len(source[1]):
        raise PMHError(
            f"`pairs`: the tensors have {[len(x) for x in source]} samples. Give two tensors that hold the same "
            "samples in the same order."
        )
    return TensorDataset(*(to_tensor("pairs", x) for x in source))


def _form(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict of {sorted(map(str, value))}"
    return f"a tuple of {len(value)}" if isinstance(value, tuple | list) else f"a {type(value).__name__}"
