"""The nuisance's covariance Σ, as the mean of δδᵀ over a few difference vectors."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array

from pmh_lightning.errors import PMHError, PMHWarning, require_number
from pmh_lightning.nuisance import Subspace

Pairs = tuple[ArrayLike, ArrayLike]

#: As a share of the columns' mean noise. A column that never moved must still be under some ridge.
_NOISE_FLOOR = 1e-3


@dataclass(frozen=True)
class Differences:
    """``rows`` has shape ``(differences, columns)``. Only differences of pairs ``are_samples``, and can be held out."""

    rows: np.ndarray
    are_samples: bool

    @staticmethod
    def of(estimator: Any, pairs: Pairs | None, nuisance: Subspace | None) -> "Differences":
        """Read the differences from ``pairs`` or ``nuisance``, for an ``estimator`` that has seen its training data."""
        if pairs is not None and nuisance is not None:
            raise PMHError("`fit` got both `pairs` and `nuisance`. Give one of them, and not both.")
        if pairs is not None:
            found = Differences(_of_pairs(estimator, pairs), are_samples=True)
        elif nuisance is not None:
            found = Differences(_of_subspace(nuisance), are_samples=False)
        else:
            message = (
                f"{type(estimator).__name__}.fit got neither `pairs` nor `nuisance`, so it is matched to nothing. "
                "Pass one of them to describe the shift."
            )
            warnings.warn(message, PMHWarning, stacklevel=3)
            return Differences(np.zeros((0, estimator.n_features_in_)), are_samples=False)
        argument = "pairs" if found.are_samples else "nuisance"
        width = found.rows.shape[1]
        if width != estimator.n_features_in_:
            raise PMHError(
                f"`{argument}`: it has {width} columns, and `X` has {estimator.n_features_in_}. Give both the same "
                "columns."
            )
        if not found.rows.any():
            raise PMHError(
                f"`{argument}`: it shows no difference between the sides. Give each side's own measurements."
            )
        return found

    def ridge_scales(self, noise_power: float) -> np.ndarray:
        """How hard the ridge pulls on each column, with a median of 1."""
        noise = self.rows.var(axis=0) if self.are_samples else (self.rows**2).sum(axis=0)
        scales = (noise / (noise.mean() or 1.0) + _NOISE_FLOOR) ** noise_power
        return scales / np.median(scales)

    def at_most(self, count: int) -> "Differences":
        return Differences(self.rows[some_rows(len(self.rows), count)], True) if self.are_samples else self


def some_rows(rows: int, most: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(rows)[:most])


def require_settings(alpha: float | None, weight: float | None, noise_power: float | None) -> None:
    if alpha is not None:
        require_number("alpha", alpha, positive=True)
    if weight is not None:
        require_number("weight", weight)
    if noise_power is not None:
        require_number("noise_power", noise_power, at_most=3)


def _of_pairs(estimator: Any, pairs: Pairs) -> np.ndarray:
    if not isinstance(pairs, tuple | list) or len(pairs) != 2:
        raise PMHError(
            "`pairs`: give two arrays that hold the same samples, as the source and as the deployment measure them."
        )
    names, sides = getattr(estimator, "feature_names_in_", None), []
    for side in pairs:
        if names is not None and (own := getattr(side, "columns", None)) is not None:
            missing = [name for name in names if name not in own]
            if missing:
                raise PMHError(f"`pairs`: a side lacks the column {missing[0]!r}. Give both the columns of `X`.")
            side = side[names]  # type: ignore[index]
        sides.append(check_array(side, dtype=np.float64, input_name="pairs"))
    if sides[0].shape != sides[1].shape:
        raise PMHError(
            f"`pairs`: the sides have the shapes {sides[0].shape} and {sides[1].shape}. Give both the same samples "
            "and columns."
        )
    return sides[1] - sides[0]


def _of_subspace(nuisance: Subspace) -> np.ndarray:
    if not isinstance(nuisance, Subspace):
        raise PMHError(
            f"`nuisance`: got {type(nuisance).__name__}. Give a Subspace, such as the result of "
            "`estimate.from_domains`."
        )
    rows = nuisance.basis.flatten(1) * nuisance.sigma.reshape(-1, 1)
    return rows.detach().cpu().double().numpy() * np.sqrt(len(rows))
