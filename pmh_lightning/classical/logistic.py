from functools import cache
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import LogisticRegression
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from pmh_lightning.classical.differences import Differences, Pairs, require_settings, some_rows
from pmh_lightning.nuisance import Subspace

#: The usual value of each setting comes first. Those of alpha are in units of a column's mean variance.
_CHOICES = ((1.0, 0.01, 0.1, 10.0, 100.0), (1.0, 0.01, 0.1, 10.0), (0.0, 1.0))
_FOLDS = 3
_MOST_ROWS_TO_CHOOSE_ON, _MOST_PAIRS_TO_CHOOSE_ON = 2000, 1000
_MOST_ITERATIONS = 2000


class MatchedLogisticRegression(ClassifierMixin, BaseEstimator):
    """Logistic regression whose logits also hold still under a nuisance, such as a change of instrument.

    It minimises the summed cross-entropy plus half of ``MatchedRidge``'s penalty on each class's weights. Settings that
    are None are chosen one after the other, by the cross-entropy on held-out samples that are moved by held-out
    differences, in three folds.

    Args:
        alpha: The strength of the ridge, which is ``1 / C`` in scikit-learn's ``LogisticRegression``.
        weight: The strength of the matched penalty. At 0 there is none.
        noise_power: How much harder the ridge shrinks the weight of a column that is noisy across the pairs. It runs
            from 0, where all columns are treated alike, to 3.

    Attributes:
        classes_: The classes, in the order of the probabilities.
        coef_: The weights, of shape ``(classes, columns)``, or ``(1, columns)`` for two classes.
        intercept_: The constant that is added to each logit.
        alpha_: The ``alpha`` that was given or chosen.
        weight_: The ``weight`` that was given or chosen.
        noise_power_: The ``noise_power`` that was given or chosen.

    Example:
        >>> import numpy as np
        >>> X = np.arange(20.0)[:, None] * [1, 1]
        >>> y = np.where(X[:, 0] < 10, "low", "high")
        >>> model = MatchedLogisticRegression().fit(X, y, pairs=(X[:6], X[:6] + [0, 30]))
        >>> model.predict([[3.0, 33.0]]).tolist()
        ['low']
    """

    def __init__(
        self, alpha: float | None = None, weight: float | None = None, noise_power: float | None = None
    ) -> None:
        self.alpha, self.weight, self.noise_power = alpha, weight, noise_power

    def fit(self, X: ArrayLike, y: ArrayLike, *, pairs: Pairs | None = None, nuisance: Subspace | None = None) -> Self:
        """Fit the classifier to labelled source samples, against the nuisance that ``pairs`` or ``nuisance`` gives.

        Args:
            X: The samples, of shape ``(samples, columns)``. The columns should share a scale.
            y: The class of each sample, of shape ``(samples,)``.
            pairs: Two arrays with the columns of ``X``. They hold the same samples, as the source and as the deployment
                measure them.
            nuisance: A subspace to use in place of ``pairs``, such as the result of ``estimate.from_domains``.

        Returns:
            The fitted estimator.

        Raises:
            PMHError: If a setting is out of range, or if the pairs do not fit ``X`` or show no difference.
        """
        require_settings(self.alpha, self.weight, self.noise_power)
        x, labels = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(labels)
        self.classes_, numbers = np.unique(labels, return_inverse=True)
        differences = Differences.of(self, pairs, nuisance)
        self.alpha_, self.weight_, self.noise_power_ = settings = self._settings(x, numbers, differences)
        self.coef_, self.intercept_ = _fitted(x, numbers, differences, *settings)
        return self

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Compute the logits of each sample.

        Args:
            X: The samples, of shape ``(samples, columns)``.

        Returns:
            An array of shape ``(samples, classes)``. With two classes it holds the second class's logit alone, and has
            shape ``(samples,)``.
        """
        logits = self._logits(X)
        return logits[:, 1] if len(self.classes_) == 2 else logits

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Compute the probability of each class.

        Args:
            X: The samples, of shape ``(samples, columns)``.

        Returns:
            An array of shape ``(samples, classes)``, in the order of ``classes_``.
        """
        return softmax(self._logits(X), axis=1)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the likeliest class of each sample.

        Args:
            X: The samples, of shape ``(samples, columns)``.

        Returns:
            An array of shape ``(samples,)`` that holds members of ``classes_``.
        """
        numbers = self._logits(X).argmax(axis=1)
        return self.classes_[numbers]

    def _logits(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        return _logits(validate_data(self, X, dtype=np.float64, reset=False), self.coef_, self.intercept_)

    def _settings(self, x: np.ndarray, y: np.ndarray, differences: Differences) -> tuple[float, ...]:
        alphas = [alpha * (x.var(axis=0).mean() or 1.0) for alpha in _CHOICES[0]]
        usual = [alphas, *(_CHOICES[1:] if len(differences.rows) else [[0.0], [0.0]])]
        given = (self.alpha, self.weight, self.noise_power)
        choices = [list(values) if own is None else [own] for own, values in zip(given, usual, strict=True)]
        some, differences = some_rows(len(x), _MOST_ROWS_TO_CHOOSE_ON), differences.at_most(_MOST_PAIRS_TO_CHOOSE_ON)
        loss = cache(lambda settings: _held_out_loss(x[some], y[some], differences, settings))
        best = tuple(values[0] for values in choices)
        for place in (place for place in (1, 0, 2) if len(choices[place]) > 1):
            best = min(((*best[:place], value, *best[place + 1 :]) for value in choices[place]), key=loss)
        return best


def _fitted(
    x: np.ndarray, y: np.ndarray, differences: Differences, alpha: float, weight: float, noise_power: float
) -> tuple[np.ndarray, np.ndarray]:
    """In the coordinates in which the whole penalty is ‖w‖², this is scikit-learn's logistic regression."""
    count = len(differences.rows)
    scales = np.sqrt(alpha * (differences.ridge_scales(noise_power) if count else np.ones(x.shape[1])))
    _, singular, vt = np.linalg.svd(differences.rows / scales, full_matrices=False)
    removed = 1 - (1 + weight * len(x) / max(count, 1) * singular**2) ** -0.5

    def shrunk(rows: np.ndarray) -> np.ndarray:
        return rows - (rows @ vt.T * removed) @ vt

    centre = x.mean(axis=0)
    model = LogisticRegression(max_iter=_MOST_ITERATIONS).fit(shrunk((x - centre) / scales), y)
    coef = shrunk(model.coef_) / scales
    return coef, model.intercept_ - coef @ centre


def _logits(x: np.ndarray, coef: np.ndarray, intercept: np.ndarray) -> np.ndarray:
    logits = x @ coef.T + intercept
    return np.c_[np.zeros(len(x)), logits] if len(coef) == 1 else logits


def _held_out_loss(x: np.ndarray, y: np.ndarray, differences: Differences, settings: tuple[float, ...]) -> float:
    random, total, count = np.random.default_rng(0), 0.0, len(differences.rows)
    folds = np.lexsort((random.random(len(y)), y)).argsort() % _FOLDS
    for fold in range(_FOLDS):
        seen, numbers = np.unique(y[folds != fold], return_inverse=True)
        is_held = (folds == fold) & np.isin(y, seen)
        if len(seen) < 2 or not is_held.any():
            continue
        if differences.are_samples and count >= _FOLDS:
            is_kept = np.arange(count) % _FOLDS != fold
            known = Differences(differences.rows[is_kept], are_samples=True)
            moves = random.choice(differences.rows[~is_kept], is_held.sum())
        else:
            known, moves = (
                differences,
                random.normal(size=(is_held.sum(), count)) @ differences.rows / max(count, 1) ** 0.5,
            )
        logits = _logits(x[is_held] + moves, *_fitted(x[folds != fold], numbers, known, *settings))
        total -= log_softmax(logits, axis=1)[np.arange(len(logits)), seen.searchsorted(y[is_held])].sum()
    return total
