"""What an engineer would try first on a table, from scikit-learn, which is imported late since it is slow to load."""

import warnings
from typing import Any

import torch
from torch import Tensor

from pmh_lightning._portable import Chain, Constant, Stage, from_sklearn
from pmh_lightning.study.tables.scaling import own_scales
from pmh_lightning.study.tables.sides import Labelled, Sides, joined

#: Boosting grows a tree for each class in each round, and each tree reads every column.
_MOST_BOOSTED_TREES, _MOST_ROUNDS, _COLUMNS_A_SPLIT, _BINS = 400, 100, 30, 32
_ROWS_A_LEAF, _MOST_BOOSTED_ROWS = 200, 200_000


def constant(sides: Sides) -> Stage:
    """The classes' shares or the mean: the deployment's, where it has labels."""
    y = sides.labelled[1] if len(sides.labelled[1]) else sides.source[1]
    return Constant(y.mean()[None] if sides.classes is None else (y.bincount(minlength=sides.classes) + 0.5).log())


def linear(sides: Sides) -> Stage:
    return _linear(sides.source, sides.classes)


def boosting(sides: Sides) -> Stage:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    x, y = sides.at_most(_MOST_BOOSTED_ROWS).source
    rounds = max(min(_MOST_BOOSTED_TREES // (sides.classes or 1), _MOST_ROUNDS), 10)
    model = (HistGradientBoostingClassifier if sides.classes else HistGradientBoostingRegressor)(
        max_iter=rounds,
        learning_rate=0.1 * (_MOST_ROUNDS / rounds) ** 0.5,
        max_features=min(_COLUMNS_A_SPLIT / x.shape[1], 1.0),
        max_bins=_BINS if x.shape[1] > _COLUMNS_A_SPLIT else 255,
        max_leaf_nodes=max(min(len(y) // _ROWS_A_LEAF, 31), 6),
        min_samples_leaf=max(min(20, len(y) // 20), 1),
        early_stopping=False,  # its own split refuses a class of one row
        random_state=0,
    )
    return from_sklearn(model.fit(x.numpy(), y.numpy()), sides.classes)


def own_scale(sides: Sides) -> Stage:
    for_source, for_deployment = own_scales(sides.source[0], sides.deployment)
    return Chain(for_deployment, _linear((for_source(sides.source[0]), sides.source[1]), sides.classes))


def own_scale_labelled(sides: Sides) -> Stage:
    """The deployment's labelled rows together count as much as the source's, or more if there are more."""
    for_source, for_deployment = own_scales(sides.source[0], sides.deployment)
    (x, y), (x_there, y_there) = sides.source, sides.labelled
    weights = torch.cat([torch.ones(len(y)), torch.full((len(y_there),), max(len(y) / max(len(y_there), 1), 1))])
    rows = joined((for_source(x), y), (for_deployment(x_there), y_there))
    return Chain(for_deployment, _linear(rows, sides.classes, weights / weights.mean()))


def own_scale_at_home(model: Stage, sides: Sides) -> Stage:
    return Chain(own_scales(sides.source[0], sides.deployment)[0], model.get_submodule("stages.1"))  # type: ignore[arg-type]


def labelled_only(sides: Sides) -> Stage:
    for_deployment = own_scales(sides.source[0], sides.deployment)[1]
    return Chain(for_deployment, _linear((for_deployment(sides.labelled[0]), sides.labelled[1]), sides.classes))


def _linear(rows: Labelled, classes: int | None, weights: Tensor | None = None) -> Stage:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression, RidgeCV

    model: Any = LogisticRegression(max_iter=300) if classes else RidgeCV(torch.logspace(-3, 4, 15).tolist())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the study scores the fit as it is
        model.fit(rows[0].double().numpy(), rows[1].numpy(), None if weights is None else weights.double().numpy())
    return from_sklearn(model, classes)
