"""From scikit-learn's fitted models to stages that give the same outputs, so that an export does without it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pmh_lightning._storage.stages import Affine, Chain, Constant, Rescale, Stage
from pmh_lightning.domains.tables.stages import Trees

#: The logit of a class that the model never saw.
_RULED_OUT = -1e4


def from_sklearn(model: Any, classes: int | None = None) -> Stage:
    """A linear, boosted or constant model, a ``StandardScaler``, or a pipeline of them.

    A classifier must have been fitted to class numbers. ``classes`` is how many there are, if it may have seen fewer.
    """
    # Imported here, since it takes seconds to load.
    from sklearn.dummy import DummyClassifier, DummyRegressor
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import StandardScaler

    stage: Stage
    if isinstance(model, Pipeline):
        return Chain(*(from_sklearn(step, classes) for _, step in model.steps))
    if isinstance(model, StandardScaler):
        scale = 1 / model.scale_ if model.with_std else np.ones(model.n_features_in_)
        return Rescale(_tensor(scale), _tensor(-scale * (model.mean_ if model.with_mean else 0)))
    if isinstance(model, DummyRegressor):
        return Constant(_tensor(model.constant_).flatten())
    if isinstance(model, DummyClassifier):
        stage, outputs = Constant(_tensor(model.class_prior_).log()), len(model.classes_)
    elif isinstance(model, HistGradientBoostingClassifier | HistGradientBoostingRegressor):
        start = _tensor(model._baseline_prediction).flatten()
        stage, outputs = Chain(_trees_of(model), Rescale(torch.ones_like(start), start)), len(start)
    elif hasattr(model, "coef_"):
        weight = _tensor(np.atleast_2d(model.coef_))
        stage, outputs = Affine(weight, _tensor(model.intercept_).expand(len(weight))), len(weight)
    else:
        raise TypeError(f"A {type(model).__name__} cannot be stored as a stage.")
    return Chain(stage, _to_every_class(model.classes_, outputs, classes)) if hasattr(model, "classes_") else stage


def _trees_of(model: Any) -> Trees:
    """The trees of a fitted ``HistGradientBoosting`` model, without the constant that it starts from."""
    trees = [tree.nodes for one_round in model._predictors for tree in one_round]
    sizes = [len(nodes) for nodes in trees]
    roots, nodes = np.cumsum([0, *sizes[:-1]]), np.concatenate(trees)
    own, first = np.arange(len(nodes)), np.repeat(roots, sizes)
    left, right = (np.where(nodes["is_leaf"], own, first + nodes[side]) for side in ("left", "right"))
    # Rounded down, a threshold parts float32 values exactly as it did in float64.
    threshold = nodes["num_threshold"].astype(np.float32)
    threshold = np.where(threshold > nodes["num_threshold"], np.nextafter(threshold, -np.inf), threshold)
    arrays = (
        roots.reshape(len(model._predictors), -1),
        nodes["feature_idx"].astype(np.int64),
        threshold,
        left,
        right,
        nodes["value"].astype(np.float32),
    )
    arguments: list[Any] = [*map(torch.from_numpy, arrays), int(nodes["depth"].max())]
    return Trees(*arguments)


def _to_every_class(seen: np.ndarray, outputs: int, classes: int | None) -> Affine:
    """Of two classes, scikit-learn gives only the second one's logit, and the first one's is 0."""
    numbers = torch.as_tensor(seen).long()
    weight = torch.zeros(classes or int(numbers.max()) + 1, outputs)
    weight[numbers[-outputs:], torch.arange(outputs)] = 1
    return Affine(weight, torch.full((len(weight),), _RULED_OUT).index_fill(0, numbers, 0))


def _tensor(values: Any) -> Tensor:
    return torch.tensor(np.array(values), dtype=torch.float32)
