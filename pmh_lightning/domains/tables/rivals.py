"""What an engineer would try first on a table, and PMH in closed form. scikit-learn is slow, so it loads late."""

import warnings
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from pmh_lightning._storage.stages import Affine, Chain, Projector, Stage
from pmh_lightning.arms.arm import Fit
from pmh_lightning.arms.samples import Labelled, Samples
from pmh_lightning.domains.limits import FEWEST_ROWS_BEHIND_A_NUMBER
from pmh_lightning.domains.tables.conversion import from_sklearn
from pmh_lightning.domains.tables.scaling import own_scales
from pmh_lightning.domains.tables.shares import nearest_mixture
from pmh_lightning.errors import PMHError, PMHWarning
from pmh_lightning.estimate import from_domains

#: Boosting grows a tree for each class in each round, and each tree reads every column.
_MOST_BOOSTED_TREES, _MOST_ROUNDS, _COLUMNS_A_SPLIT, _BINS = 400, 100, 30, 32
_ROWS_A_LEAF, _MOST_BOOSTED_ROWS = 200, 200_000
_MOST_ROWS_COMPARED = 4096
#: With fewer, a deployment that shows no shift may still have one.
FEWEST_ROWS_TO_BE_ALIKE = 100


def linear(samples: Samples) -> Fit:
    model = _linear(samples.source, samples.classes)
    if samples.classes is not None:
        return Fit(model)
    some = samples.at_most(_MOST_ROWS_COMPARED)
    x = some.source[0]
    if nearest_mixture(x, torch.zeros(len(x), dtype=torch.long), some.deployment, 1)[1]:
        finding = "The deployment's inputs do not differ from the source's by more than chance."
        return Fit(model, finding, is_like_source=len(some.deployment) >= FEWEST_ROWS_TO_BE_ALIKE)
    change = float(model(some.deployment).mean() - model(x).mean())
    finding = (
        f"The deployment's inputs have shifted, and with them the mean prediction, by {change:+.3g}. That is right if "
        "the quantity has changed, and an error if the instrument has. Only labels or pairs can tell which."
    )
    return Fit(model, finding)


def boosting(samples: Samples) -> Fit:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    x, y = samples.at_most(_MOST_BOOSTED_ROWS).source
    rounds = max(min(_MOST_BOOSTED_TREES // (samples.classes or 1), _MOST_ROUNDS), 10)
    model = (HistGradientBoostingClassifier if samples.classes else HistGradientBoostingRegressor)(
        max_iter=rounds,
        learning_rate=0.1 * (_MOST_ROUNDS / rounds) ** 0.5,
        max_features=min(_COLUMNS_A_SPLIT / x.shape[1], 1.0),
        max_bins=max(min(_BINS if x.shape[1] > _COLUMNS_A_SPLIT else 255, len(y) // FEWEST_ROWS_BEHIND_A_NUMBER), 2),
        max_leaf_nodes=max(min(len(y) // _ROWS_A_LEAF, 31), 6),
        min_samples_leaf=max(min(20, len(y) // 20), FEWEST_ROWS_BEHIND_A_NUMBER),
        early_stopping=False,  # its own split refuses a class of one row
        random_state=0,
    )
    return Fit(from_sklearn(model.fit(x.numpy(), y.numpy()), samples.classes))


def own_scale(samples: Samples) -> Fit:
    for_source, for_deployment = own_scales(samples.source[0], samples.deployment)
    return Fit(Chain(for_deployment, _linear((for_source(samples.source[0]), samples.source[1]), samples.classes)))


def own_scale_labelled(samples: Samples) -> Fit:
    """The deployment's labelled rows together count as much as the source's, or more if there are more."""
    for_source, for_deployment = own_scales(samples.source[0], samples.deployment)
    (x, y), (x_there, y_there) = samples.source, samples.labelled
    weights = torch.cat([torch.ones(len(y)), torch.full((len(y_there),), max(len(y) / max(len(y_there), 1), 1))])
    rows = torch.cat([for_source(x), for_deployment(x_there)]), torch.cat([y, y_there])
    return Fit(Chain(for_deployment, _linear(rows, samples.classes, weights / weights.mean())))


def has_labels_enough(samples: Samples) -> bool:
    """To learn from alone. The weights for a class of very few rows would show those rows."""
    counts = samples.labelled[1].unique(return_counts=True)[1]
    fewest = counts.min() if samples.classes and len(counts) else counts.sum() // 2
    return len(counts) > 1 and bool(fewest >= FEWEST_ROWS_BEHIND_A_NUMBER)


def labelled_only(samples: Samples) -> Fit:
    for_deployment = own_scales(samples.source[0], samples.deployment)[1]
    x, y = samples.labelled
    return Fit(Chain(for_deployment, _linear((for_deployment(x), y), samples.classes)))


def can_be_matched(samples: Samples) -> bool:
    """A projection must leave a direction, and the sides must differ in one."""
    if samples.source[0].shape[1] < 2:
        return False
    try:
        _nuisance(samples)
    except PMHError:
        return False
    return True


def matched_linear(samples: Samples) -> Fit:
    from pmh_lightning.classical import MatchedLogisticRegression, MatchedRidge

    model: Any = MatchedRidge()
    if samples.classes:  # without pairs to hold out, a search would only fit the estimate's own errors
        model = MatchedLogisticRegression() if samples.pairs else MatchedLogisticRegression(1.0, 1.0, 0.0)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the study scores the fit as it is
        model.fit(*(tensor.numpy() for tensor in samples.source), **_nuisance(samples))
    return Fit(from_sklearn(model, samples.classes))


def projected_linear(samples: Samples) -> Fit:
    """The projection is folded into the weights, since its directions may be those of single pairs."""
    from pmh_lightning.classical import NuisanceProjection

    x, y = samples.source
    directions = NuisanceProjection().fit(x[:1].numpy(), **_nuisance(samples)).components_
    projector = Projector(torch.tensor(directions, dtype=x.dtype))
    model = linear(replace(samples, source=(projector(x), y))).model
    first, *others = model.stages if isinstance(model, Chain) else [model]
    assert isinstance(first, Affine)
    return Fit(Chain(Affine(projector(first.weight), first.bias), *others))


@lru_cache(maxsize=1)
def _nuisance(samples: Samples) -> dict[str, Any]:
    """The argument of an estimator's ``fit``. Several arms need it, and on a wide table it takes seconds."""
    if samples.pairs is not None:
        return {"pairs": [rows.numpy() for rows in samples.pairs]}
    some = samples.at_most(_MOST_ROWS_COMPARED)
    with warnings.catch_warnings(action="ignore", category=PMHWarning):  # the preflight says what it thinks of it
        return {"nuisance": from_domains(some.source[0], some.deployment)}


def _linear(rows: Labelled, classes: int | None, weights: Tensor | None = None) -> Stage:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression, RidgeCV

    model: Any = LogisticRegression(max_iter=300) if classes else RidgeCV(torch.logspace(-3, 4, 15).tolist())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the study scores the fit as it is
        model.fit(rows[0].double().numpy(), rows[1].numpy(), None if weights is None else weights.double().numpy())
    return from_sklearn(model, classes)
