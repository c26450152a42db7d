from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from pmh_lightning.classical.differences import Differences, Pairs
from pmh_lightning.errors import PMHError, require_count
from pmh_lightning.nuisance import Subspace

_ENERGY_LEFT = 1e-4


class NuisanceProjection(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Removes the nuisance's leading directions from every row, so that no later model can depend on them.

    Args:
        rank: How many directions to remove. By default, those that hold 99.99% of the nuisance's energy, but no more
            than half as many as there are columns.

    Attributes:
        components_: The directions, which are orthonormal, of shape ``(rank, columns)``.

    Example:
        >>> import numpy as np
        >>> X = np.ones((1, 2))
        >>> NuisanceProjection().fit(X, pairs=(X, X + [0, 9])).transform([[3.0, 12.0]]).round(6).tolist()
        [[3.0, 0.0]]
    """

    def __init__(self, rank: int | None = None) -> None:
        self.rank = rank

    def fit(
        self, X: ArrayLike, y: object = None, *, pairs: Pairs | None = None, nuisance: Subspace | None = None
    ) -> Self:
        """Find the directions. Of ``X``, only the columns are read. The rest is as in ``MatchedRidge.fit``."""
        if self.rank is not None:
            require_count("rank", self.rank)
        columns = validate_data(self, X, dtype=np.float64).shape[1]
        rows = Differences.of(self, pairs, nuisance).rows
        _, singular, directions = np.linalg.svd(rows, full_matrices=False)
        from_each_on = np.cumsum(singular[::-1] ** 2)[::-1]
        if len(rows) and (self.rank or 1) > (most := min(np.linalg.matrix_rank(rows), columns - 1)):
            raise PMHError(
                f"rank: at most {most} directions can be removed, since the nuisance must span them and one of the "
                f"{columns} columns' must be left. Give a lower rank, or more pairs."
            )
        usual = min(int((from_each_on > _ENERGY_LEFT * from_each_on[:1]).sum()), columns // 2)
        self.components_ = directions[: self.rank or usual]
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        """The rows of ``X`` without their parts along ``components_``."""
        check_is_fitted(self)
        x = validate_data(self, X, dtype=np.float64, reset=False)
        return x - x @ self.components_.T @ self.components_
