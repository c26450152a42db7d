"""The files of a model that needs neither its class nor its training data."""

from pathlib import Path
from typing import Any

import torch

from pmh_lightning._storage import models
from pmh_lightning._storage.stages import Affine, Chain, Projector, Stage
from pmh_lightning.domains.card import DataCard
from pmh_lightning.domains.tables.distillation import holds_rows, without_rows
from pmh_lightning.nuisance import Subspace
from pmh_lightning.nuisance.factor import factor, orthonormal
from pmh_lightning.serving.predictor import Predictor


def stored_model(path: Path, said: list[str]) -> Stage:
    """That of an arm without a Trainer. No export may hold rows, whichever version fitted the model."""
    model = models.load(path)
    if holds_rows(model):
        said.append("The stored model holds training rows, so the export imitates it without them.")
    return without_rows(model)


def frozen_network(card: DataCard, checkpoint: dict[str, Any], projected_out: Subspace | None) -> Stage:
    model = card.network.from_saved(checkpoint).portable()
    if projected_out is None:
        return model
    directions = factor(projected_out, torch.empty(1, *projected_out.basis.shape[1:]))
    assert directions is not None
    assert isinstance(model, Chain)
    projector, (first, *others) = Projector(orthonormal(directions)), model.stages
    if isinstance(first, Affine):
        return Chain(Affine(projector(first.weight), first.bias), *others)  # type: ignore[arg-type]
    return Chain(projector, model)


def files_of(model: Stage, card: DataCard, about: dict[str, Any], *, onnx: bool) -> dict[str, bytes]:
    predictor = Predictor(model, card.inputs, card.classes, about)
    if not onnx:
        return predictor._files()
    from pmh_lightning.serving.onnx_graph import ONNX_FILE, graph_of  # it needs an extra

    return predictor._files() | {ONNX_FILE: graph_of(predictor)}
