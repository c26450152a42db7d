"""Linear probes: how much of the label a layer holds, and keeps under noise."""

import warnings
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from pmh_lightning.estimate.signal import are_classes

_FEWEST_ROWS = 20
_FOLDS = 2


def probe_scores(clean: Tensor, labels: Tensor, tested: Sequence[Tensor]) -> list[float] | None:
    """Accuracy or R² on each of ``tested``, by probes that are fitted to the clean features of the other samples."""
    from sklearn.linear_model import LogisticRegression, RidgeCV  # slow to import
    from sklearn.metrics import accuracy_score, r2_score
    from sklearn.model_selection import KFold
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    is_classes = are_classes(labels)
    y = labels.flatten().numpy() if is_classes else labels.reshape(len(labels), -1).double().numpy()
    if len(y) < _FEWEST_ROWS or not all(x.isfinite().all() for x in (clean, labels, *tested)):
        return None
    predicted = [np.empty_like(y) for _ in tested]
    for fitted, held_out in KFold(_FOLDS, shuffle=True, random_state=0).split(y):
        if len(np.unique(y[fitted])) < 2:
            return None
        probe = make_pipeline(StandardScaler(), LogisticRegression() if is_classes else RidgeCV(np.logspace(-2, 4, 7)))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of a hundred iterations, or of many classes, neither of which matters
            probe.fit(clean.numpy()[fitted], y[fitted])
        for x, result in zip(tested, predicted, strict=True):
            result[held_out] = probe.predict(x.numpy()[held_out]).reshape(result[held_out].shape)
    return [float((accuracy_score if is_classes else r2_score)(y, result)) for result in predicted]
