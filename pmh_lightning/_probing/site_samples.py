"""Labelled samples at the place where δ is added, for the ``signal`` arm, the preflight and allocation."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pmh_lightning._batches.labels import find_labels
from pmh_lightning._batches.nested import last_name, tensors_in
from pmh_lightning._batches.pooling import pooled
from pmh_lightning._engine import DryRun
from pmh_lightning.errors import PMHError
from pmh_lightning.estimate.signal import MOST_NUMBERS, MOST_ROWS, are_class_maps, as_row_targets, signal_of
from pmh_lightning.nuisance import PerPosition
from pmh_lightning.nuisance.base import Placement
from pmh_lightning.nuisance.controls import Signal
from pmh_lightning.randomness import forked, generator_for

#: Each is a large image to decode and encode.
_MOST_MAPS = 256


class NoLabelledRows(PMHError):
    """Its message is a reason, which the caller puts into a sentence."""


@dataclass(frozen=True)
class LabelledRows:
    """If ``dim`` is given, each sample is a mean over positions, which keeps those dimensions and a single position."""

    x: Tensor
    y: Tensor
    dim: list[int] | None


def labelled_rows(dry_run: DryRun, place: Placement, seed: int, batches: Iterable[Any] | None = None) -> LabelledRows:
    """From ``batches``, or from a sample of the training samples."""
    if batches is None:
        if (rows := dry_run.loop.training_rows()) is None:
            raise NoLabelledRows("samples are drawn only from one DataLoader over an indexed data set")
        batches = rows.sample(MOST_ROWS, generator_for("cpu", seed, "signal"))
    readings, targets = [], []
    with forked(dry_run.device, seed), dry_run.steady():
        for raw in batches:
            batch = dry_run.prepared(raw)
            (x, tokens), labels = dry_run.read(batch, place.layer), find_labels(batch)
            x = _by_graph(x.to(torch.promote_types(x.dtype, torch.float32)), labels, batch)
            if labels is None or labels.shape[:1] != x.shape[:1]:
                raise NoLabelledRows("the batch holds no label for each sample that δ is added to")
            if not labels.isfinite().all():
                raise NoLabelledRows("some labels are not finite")
            most_rows = MOST_ROWS
            if are_class_maps(labels) and isinstance(place.nuisance, PerPosition):
                # Pooled at once, or a handful of feature maps would fill the sample.
                x, tokens, most_rows = _one_position(x, place.nuisance.dim, tokens), None, _MOST_MAPS
            readings.append((x.cpu(), None if tokens is None else tokens.cpu()))
            targets.append(as_row_targets(labels).cpu())
            if sum(x.numel() for x, _ in readings) >= MOST_NUMBERS or sum(map(len, targets)) >= most_rows:
                break
    if len({labels.shape[1:] for labels in targets}) > 1:
        raise NoLabelledRows("the labels differ in shape from batch to batch")
    dim = _feature_dims(place, readings)
    inputs = [x if dim is None else _one_position(x, dim, tokens) for x, tokens in readings]
    if len({x.shape[1:] for x in inputs}) > 1:
        raise NoLabelledRows("the samples that δ is added to differ in width")
    return LabelledRows(torch.cat(inputs), torch.cat(targets), dim)


def estimate_signal(dry_run: DryRun, place: Placement, seed: int) -> Signal:
    try:
        rows = labelled_rows(dry_run, place, seed)
        if (signal := signal_of(rows.x if rows.dim is None else pooled(rows.x, rows.dim), rows.y)) is None:
            raise NoLabelledRows("the labels or the inputs of the training samples do not vary")
    except NoLabelledRows as error:
        raise PMHError(
            f"`arm='signal'` cannot find the directions that carry the label: {error}. Pass them as `signal`, a "
            "tensor of shape (rank, *input shape), or leave this arm out."
        ) from None
    return signal if rows.dim is None else PerPosition(signal, rows.dim, shared=True)


def _by_graph(x: Tensor, labels: Tensor | None, batch: Any) -> Tensor:
    """Average the nodes of each graph, if the labels belong to graphs."""
    graphs = next((t for path, t in tensors_in(batch) if last_name(path) == "batch" and t.shape == x.shape[:1]), None)
    if graphs is None or labels is None or labels.shape[:1] != (int(graphs.max()) + 1,):
        return x
    sizes = graphs.bincount().clamp_min(1).view(-1, *[1] * (x.ndim - 1))
    return x.new_zeros(len(labels), *x.shape[1:]).index_add_(0, graphs, x) / sizes


def _feature_dims(place: Placement, readings: list[tuple[Tensor, Tensor | None]]) -> list[int] | None:
    if isinstance(place.nuisance, PerPosition):
        return place.nuisance.dim
    shapes, (x, tokens) = {x.shape[1:] for x, _ in readings}, readings[0]
    if x.ndim == 3 and tokens is not None and tokens.shape == x.shape[:2]:
        return [-1]
    if len(shapes) == 1 or x.ndim < 3:
        return None
    return [-1] if x.ndim == 3 and len({shape[-1] for shape in shapes}) == 1 else [1]


def _one_position(x: Tensor, dim: list[int], tokens: Tensor | None) -> Tensor:
    kept = {d % x.ndim for d in dim} | {0}
    return pooled(x, dim, tokens).reshape([size if d in kept else 1 for d, size in enumerate(x.shape)])
