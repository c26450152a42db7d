"""What a pair's two domains become in each regime: a source, a sample from deployment, and rows to score on."""

import zlib
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from benchmarks.shifts.data import Domain

#: The commonest class of a skewed deployment has this many times the rows of the rarest, so one of two has 5%.
_SKEW = 19
#: A class with fewer rows is in no skewed deployment, since it could not be both given and scored.
_FEWEST_ROWS = 4
#: A study takes no smaller deployment, so one of very few rows keeps more than a third of its classes.
_FEWEST_GIVEN = 8


@dataclass(frozen=True)
class Case:
    """``labels`` marks the deployment's rows whose labels are given. Each of the ``scored`` counts by its weight."""

    source: Domain
    deployment: Domain
    labels: np.ndarray
    scored: Domain
    weights: np.ndarray


@dataclass(frozen=True)
class WholePair:
    """The usual protocol: the whole deployment is given, and is scored on the rows whose labels are held back."""

    labels_a_class: int
    options: tuple[str, ...]

    def case(self, name: str, source: Domain, deployment: Domain) -> Case:
        x, y = deployment
        is_given = pd.Series(y).groupby(y).cumcount().to_numpy() < self.labels_a_class
        return Case(source, deployment, is_given, (x[~is_given], y[~is_given]), np.ones((~is_given).sum()))


@dataclass(frozen=True)
class NewRows:
    """Half of the deployment is scored, and the sample that is given comes from the other half.

    Unless it ``is_shifted``, the source is a half of the deployment's own domain. The scored rows are weighted to the
    sample's class shares, so that all of them count. A regression predicts the column that the others explain best.
    """

    is_shifted: bool
    shares: Literal["own", "skewed", "missing"] = "own"
    rows: int | None = None
    is_regression: bool = False

    @property
    def options(self) -> tuple[str, ...]:
        """Without labels, these are the only arms that a study of tables can recommend."""
        arms = ("--arms", "linear", "boosting")
        return ("--task", "regression", *arms) if self.is_regression else (*arms, "adapted")

    def case(self, name: str, source: Domain, deployment: Domain) -> Case:
        random = np.random.default_rng(zlib.crc32(name.encode()))
        if not self.is_shifted:
            source, deployment = _halves(deployment, random)
        (x, y), scored = _halves(deployment, random)
        weights = np.ones(len(scored[1]))
        if self.shares != "own":
            shares = self._shares(deployment[1], y, random)
            total = min((y == label).sum() / share for label, share in shares.items())
            ranks = pd.Series(y).groupby(y).cumcount().to_numpy()
            is_kept = ranks < [round(total * shares.get(label, 0)) for label in y]
            x, y = x[is_kept], y[is_kept]
            weights = np.array([shares.get(label, 0) / (scored[1] == label).sum() for label in scored[1]])
        given = x[: self.rows], y[: self.rows]
        if self.is_regression:
            column = _best_explained(source[0])
            source, given, scored = ((np.delete(x, column, 1), x[:, column]) for x, _ in (source, given, scored))
        return Case(source, given, np.zeros(len(given[1]), dtype=bool), scored, weights)

    def _shares(self, y: np.ndarray, given: np.ndarray, random: np.random.Generator) -> dict[int, float]:
        classes, counts = np.unique(y, return_counts=True)
        classes = random.permutation(classes[counts >= max(_FEWEST_ROWS, counts.max() / _SKEW)])
        if self.shares == "missing":
            kept = classes[: max(len(classes) // 3, min(len(classes) - 1, 2))]
            while len(kept) * min((given == label).sum() for label in kept) < _FEWEST_GIVEN and len(kept) < len(
                classes
            ):
                kept = classes[: len(kept) + 1]
            return dict.fromkeys(kept, 1 / len(kept))
        sizes = np.geomspace(_SKEW, 1, len(classes))
        return dict(zip(classes, sizes / sizes.sum(), strict=True))


Regime = WholePair | NewRows

REGIMES: dict[str, Regime] = {
    "no_labels": WholePair(0, ("--seeds", "3")),
    # Of those labels, two a class train, and the rest are the study's validation and test rows.
    "five_labels": WholePair(5, ("--seeds", "1", "--data.train_share", "0.4")),
    "no_shift": NewRows(False),
    "skewed": NewRows(False, "skewed"),
    "missing_classes": NewRows(False, "missing"),
    "ten_rows": NewRows(False, rows=10),
    "regression": NewRows(False, is_regression=True),
    "shift": NewRows(True),
    "shift_skewed": NewRows(True, "skewed"),
    "shift_missing_classes": NewRows(True, "missing"),
    "shift_ten_rows": NewRows(True, rows=10),
    "shift_regression": NewRows(True, is_regression=True),
}


def _halves(domain: Domain, random: np.random.Generator) -> tuple[Domain, Domain]:
    """Each has half of each class, in a random order."""
    order = random.permutation(len(domain[1]))
    x, y = domain[0][order], domain[1][order]
    is_first = pd.Series(y).groupby(y).cumcount().to_numpy() % 2 == 0
    return (x[is_first], y[is_first]), (x[~is_first], y[~is_first])


def _best_explained(x: np.ndarray) -> int:
    """Of the columns with many different values, the one that correlates most with the others, on the mean."""
    distinct = np.array([len(np.unique(column)) for column in x.T])
    varied = np.flatnonzero(distinct >= np.median(distinct[distinct > 1]))
    return int(varied[np.square(np.corrcoef(x[:, varied].T)).mean(axis=0).argmax()])
