"""PMH for a linear model, against what the pairs show or else against how the sides' rows differ."""

import warnings
from typing import Any

import torch

from pmh_lightning._portable import Chain, Projector, Stage, from_sklearn
from pmh_lightning.errors import PMHError
from pmh_lightning.study.tables import rivals
from pmh_lightning.study.tables.sides import Sides, Splits


def can_be_matched(splits: Splits) -> bool:
    """A projection must leave a direction, and the sides must differ in one."""
    if splits.training.source[0].shape[1] < 2:
        return False
    try:
        _nuisance(splits.training)
    except PMHError:
        return False
    return True


def matched_linear(sides: Sides) -> Stage:
    from pmh_lightning.classical import MatchedLogisticRegression, MatchedRidge  # scikit-learn is slow to load

    nuisance = _nuisance(sides)
    model: Any = MatchedRidge()
    if sides.classes:  # without pairs to hold out, a search would only fit the estimate's own errors
        model = MatchedLogisticRegression() if "pairs" in nuisance else MatchedLogisticRegression(1.0, 1.0, 0.0)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the study scores the fit as it is
        model.fit(*(tensor.numpy() for tensor in sides.source), **nuisance)
    return from_sklearn(model, sides.classes)


def projected_linear(sides: Sides) -> Stage:
    from pmh_lightning.classical import NuisanceProjection

    x, y = sides.source
    directions = NuisanceProjection().fit(x[:1].numpy(), **_nuisance(sides)).components_
    projector = Projector(torch.tensor(directions, dtype=x.dtype))
    return Chain(projector, rivals.linear(Sides((projector(x), y), sides.labelled, sides.unlabelled, sides.classes)))


def _nuisance(sides: Sides) -> dict[str, Any]:
    """The argument of an estimator's ``fit``."""
    if getattr(sides.data, "source_pairs", None) is not None:
        return {"pairs": [rows.tensors[0].numpy() for rows in (sides.data.source_pairs, sides.data.deployment_pairs)]}
    return {"nuisance": sides.difference}
