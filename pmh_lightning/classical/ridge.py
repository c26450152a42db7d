from collections.abc import Iterator
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.linear_model import ridge_regression
from sklearn.utils.validation import check_is_fitted, validate_data

from pmh_lightning.classical.differences import Differences, Pairs, require_settings, some_rows
from pmh_lightning.nuisance import Subspace

#: As shares of the centred samples' sum of squares.
_ALPHAS = np.logspace(-9, 0, 37)
_WEIGHTS = (0.1, 1.0, 10.0, 100.0)
_NOISE_POWERS = (0.0, 0.5, 1.0)
_MOST_ROWS_TO_CHOOSE_ON, _MOST_PAIRS_TO_CHOOSE_ON = 2000, 1000


class MatchedRidge(RegressorMixin, BaseEstimator):
    """Ridge regression whose predictions also hold still under a nuisance, such as a change of instrument.

    For ``n`` samples it minimises ``‖y − Xw − b‖² + alpha · Σⱼ gⱼwⱼ² + weight · n · wᵀΣw`` in closed form, where Σ is
    the mean of δδᵀ over the pairs' differences δ. A few pairs cannot span each column's own noise, so the ridge can
    follow that noise: ``gⱼ`` is ``(vⱼ + mean(v) / 1000) ** noise_power`` over its median, where ``vⱼ`` is δ's variance
    in column j.

    Settings that are None are chosen by the exact leave-one-out error on the samples, plus the squared change in the
    prediction across a left-out pair. No label of the deployment is needed.

    Args:
        alpha: The strength of the ridge, as in scikit-learn's ``Ridge``.
        weight: The strength of the matched penalty. At 0 there is none, and as it grows Σ's range is projected out.
        noise_power: How much harder the ridge shrinks the weight of a column that is noisy across the pairs. It runs
            from 0, where all columns are treated alike, to 3.

    Attributes:
        coef_: The weights ``w``, of shape ``(columns,)``.
        intercept_: The constant term ``b``.
        alpha_: The ``alpha`` that was given or chosen.
        weight_: The ``weight`` that was given or chosen.
        noise_power_: The ``noise_power`` that was given or chosen.

    Example:
        The second instrument adds an offset to the second column, so the model learns to do without that column.

        >>> import numpy as np
        >>> y = np.arange(20.0)
        >>> X = np.c_[y, y]
        >>> model = MatchedRidge().fit(X, y, pairs=(X[:5], X[:5] + [0, 9]))
        >>> model.predict([[3.0, 12.0]]).round(1)
        array([3.])
    """

    def __init__(
        self, alpha: float | None = None, weight: float | None = None, noise_power: float | None = None
    ) -> None:
        self.alpha, self.weight, self.noise_power = alpha, weight, noise_power

    def fit(self, X: ArrayLike, y: ArrayLike, *, pairs: Pairs | None = None, nuisance: Subspace | None = None) -> Self:
        """Fit the model to labelled samples of the source, against the nuisance that ``pairs`` or ``nuisance`` gives.

        Args:
            X: The samples, of shape ``(samples, columns)``. The columns should share a scale.
            y: The quantity to predict, of shape ``(samples,)``.
            pairs: Two arrays with the columns of ``X``. They hold the same samples, as the source and as the deployment
                measure them.
            nuisance: A subspace to use in place of ``pairs``, such as the result of ``estimate.from_domains``.

        Returns:
            The fitted estimator.

        Raises:
            PMHError: If a setting is out of range, or if the pairs do not fit ``X`` or show no difference.
        """
        require_settings(self.alpha, self.weight, self.noise_power)
        x, target = validate_data(self, X, y, dtype=np.float64, y_numeric=True, ensure_min_samples=2)
        differences = Differences.of(self, pairs, nuisance)
        self.alpha_, self.weight_, self.noise_power_ = self._settings(x, target, differences)
        rows, goals, scales = _stacked(x, target, differences, self.weight_, self.noise_power_)
        self.coef_ = ridge_regression(rows, goals, self.alpha_, solver="cholesky") / scales
        self.intercept_ = float(target.mean() - x.mean(axis=0) @ self.coef_)
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the quantity for samples from either the source or the deployment.

        Args:
            X: The samples, of shape ``(samples, columns)``.

        Returns:
            An array of shape ``(samples,)``.
        """
        check_is_fitted(self)
        return validate_data(self, X, dtype=np.float64, reset=False) @ self.coef_ + self.intercept_

    def _settings(self, x: np.ndarray, y: np.ndarray, differences: Differences) -> tuple[float, float, float]:
        if self.alpha is not None and self.weight is not None and self.noise_power is not None:
            return self.alpha, self.weight, self.noise_power
        some, is_matched = some_rows(len(x), _MOST_ROWS_TO_CHOOSE_ON), len(differences.rows) > 0
        x, y, differences = x[some], y[some], differences.at_most(_MOST_PAIRS_TO_CHOOSE_ON)
        weights = [self.weight] if self.weight is not None else _WEIGHTS if is_matched else [0.0]
        powers = [self.noise_power] if self.noise_power is not None else _NOISE_POWERS if is_matched else [0.0]
        trials = (
            (error, (alpha, weight, power))
            for weight in weights
            for power in powers
            for alpha, error in _held_out_errors(x, y, differences, weight, power, self.alpha)
        )
        return min(trials)[1]


def _stacked(
    x: np.ndarray, y: np.ndarray, differences: Differences, weight: float, noise_power: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The same problem as a plain ridge, in which each difference is a further sample whose target is 0.

    Its weights are to be divided by the scales that come last.
    """
    moves = differences.rows * np.sqrt(weight * len(x) / max(len(differences.rows), 1))
    scales = np.sqrt(differences.ridge_scales(noise_power)) if len(moves) else np.ones(x.shape[1])
    return np.vstack([x - x.mean(axis=0), moves]) / scales, np.r_[y - y.mean(), np.zeros(len(moves))], scales


def _held_out_errors(
    x: np.ndarray, y: np.ndarray, differences: Differences, weight: float, noise_power: float, alpha: float | None
) -> Iterator[tuple[float, float]]:
    """For ``alpha`` or each usual one, the mean squared error on a left-out sample plus that on a left-out pair."""
    n, (rows, goals, scales) = len(x), _stacked(x, y, differences, weight, noise_power)
    u, singular, vt = np.linalg.svd(rows, full_matrices=False)
    along, squares, moves = u.T @ goals, u**2, differences.rows / scales @ vt.T
    for one in _ALPHAS * ((rows[:n] ** 2).sum() or 1.0) if alpha is None else [alpha]:
        kept = singular**2 / (singular**2 + one)
        slack = np.maximum(1 - squares @ kept - (np.arange(len(rows)) < n) / n, 1e-12)  # 1 − each sample's leverage
        misses = (goals[:n] - u[:n] @ (kept * along)) / slack[:n]
        drifts = moves @ (singular / (singular**2 + one) * along) / (slack[n:] if differences.are_samples else 1)
        yield float(one), float(np.mean(misses**2) + np.sum(drifts**2) / max(len(drifts), 1))
