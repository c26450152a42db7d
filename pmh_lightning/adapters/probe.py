"""The linear classifier by which adapters are compared."""

from functools import partial

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from pmh_lightning.adapters.features import Features
from pmh_lightning.adapters.measures import Head

_INVERSE_PENALTIES = (0.001, 0.01, 0.1, 1.0)


def linear_probe(train: Features, inverse_penalty: float) -> Head:
    """Logistic regression on the clean samples that have a class.

    All coordinates are divided by one number, so a rigid motion or a scaling of the features leaves its answers alone.
    """
    assert train.labels is not None
    known = train.labels >= 0
    mean = train.clean[known].mean(dim=0)
    centred = train.clean[known] - mean
    scale = centred.square().mean().sqrt().clamp_min(torch.finfo().tiny)
    model = LogisticRegression(C=inverse_penalty, max_iter=1000).fit((centred / scale).numpy(), train.labels[known])
    return partial(_scores, model, mean, scale)


def best_inverse_penalty(train: Features, val: Features) -> float:
    """By the likelihood of the clean validation samples without an adapter. Their accuracy would often tie."""
    assert train.labels is not None
    assert val.labels is not None
    known = (val.labels >= 0) & torch.isin(val.labels, train.labels)
    rows, labels = val.clean[known], val.labels[known, None]

    def likelihood(value: float) -> float:
        return float(linear_probe(train, value)(rows).gather(1, labels).log().sum())

    return max(_INVERSE_PENALTIES, key=likelihood)


def _scores(model: LogisticRegression, mean: Tensor, scale: Tensor, features: Tensor) -> Tensor:
    """A column for each class up to the highest, as training may lack some."""
    scores = torch.zeros(len(features), int(model.classes_.max()) + 1)
    scores[:, model.classes_] = torch.from_numpy(model.predict_proba(((features - mean) / scale).numpy())).float()
    return scores
