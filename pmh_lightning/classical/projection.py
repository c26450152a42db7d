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
    """A transformer that removes a nuisance's strongest directions, so that no later model can depend on them.

    Args:
        rank: The number of directions to remove. By default it removes those that hold 99.99% of the nuisance's energy,
            but no more than half as many as there are columns.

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
        """Find the directions to remove, from ``pairs`` or from ``nuisance``.

        Args:
            X: The samples, of shape ``(samples, columns)``. Only the number and the names of the columns are used.
            y: This is ignored. It is accepted so that the transformer fits into a pipeline.
            pairs: Two arrays with the columns of ``X``. They hold the same samples, as the source and as the deployment
                measure them.
            nuisance: A subspace to use in place of ``pairs``, such as the result of ``estimate.from_domains``.

        Returns:
            The fitted transformer.

        Raises:
            PMHError: If the pairs do not fit ``X`` or show no difference, or if ``rank`` is more than can be removed.
        """
        if self.rank is not None:
            require_count("rank", self.rank)
        columns = validate_data(self, X, dtype=np.float64).shape[1]
        rows = Differences.of(self, pairs, nuisance).rows
        _, singular, directions = np.linalg.svd(rows, full_matrices=False)
        from_each_on = np.cumsum(singular[::-1] ** 2)[::-1]
        if len(rows) and (self.rank or 1) > (most := min(np.linalg.matrix_rank(rows), columns - 1)):
            raise PMHError(
                f"`rank`: at most {most} directions can be removed, because the nuisance must span them and at least "
                f"one of the {columns} dimensions must remain. Give a lower `rank`, or more pairs."
            )
        usual = min(int((from_each_on > _ENERGY_LEFT * from_each_on[:1]).sum()), columns // 2)
        self.components_ = directions[: self.rank or usual]
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Remove the directions in ``components_`` from each sample.

        Args:
            X: The samples, of shape ``(samples, columns)``.

        Returns:
            An array with the shape of ``X``.
        """
        check_is_fitted(self)
        x = validate_data(self, X, dtype=np.float64, reset=False)
        return x - x @ self.components_.T @ self.components_
