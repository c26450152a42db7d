"""The top of a second moment, kept in O(rank · d) memory while its rows stream past."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pmh_lightning.errors import PMHError

MOST_CHOSEN_RANK = 64
#: Rows are dealt into folds, so that estimates from parts of them can be compared at no further cost.
FOLDS = 4

_SPARE_DIRECTIONS = 32
#: Narrow rows can afford more directions: up to a width of 1,024, all of them.
_SPARE_NUMBERS = 2**20
_WIDEST_IN_DOUBLE = 2**14
_COLUMNS_AT_ONCE = 2**13
_MOST_WAITING = 1024
_ORDERS = torch.tensor(list(itertools.permutations(range(FOLDS))))


@dataclass(frozen=True)
class SecondMoment:
    """The symmetric matrix Σᵢ weights[i] · rows[i] rows[i]ᵀ. ``trace`` includes what truncation has dropped."""

    rows: Tensor
    weights: Tensor
    trace: float

    @staticmethod
    def of(rows: Tensor, weight: float = 1.0) -> "SecondMoment":
        rows = rows.flatten(1)
        rows = rows.double() if rows.shape[1] <= _WIDEST_IN_DOUBLE else rows.float()
        trace = weight * float(rows.norm(dim=1).double().square().sum())
        return SecondMoment(rows, torch.full((len(rows),), weight, dtype=torch.float64), trace)

    def scaled(self, factor: float) -> "SecondMoment":
        return SecondMoment(self.rows, factor * self.weights, factor * self.trace)

    def leading(self, most: int) -> "SecondMoment":
        return leading_of_sum([self], most)

    def along(self, directions: Tensor) -> Tensor:
        """uᵀMu for each row u."""
        return self.weights @ (self.rows @ directions.T).double().square()


def leading_of_sum(parts: Sequence[SecondMoment], most: int, out: Tensor | None = None) -> SecondMoment:
    """Up to ``most`` eigenvectors as ``rows``, with the eigenvalues of largest size, descending, as ``weights``.

    The rows are written to the start of ``out``, which may hold those of ``parts``.
    """
    weights, trace, like = torch.cat([part.weights for part in parts]), sum(part.trace for part in parts), parts[0].rows

    def blocks() -> Iterator[Tensor]:
        """Wide rows are never copied whole."""
        return map(torch.cat, zip(*(part.rows.split(_COLUMNS_AT_ONCE, dim=1) for part in parts), strict=True))

    if len(weights) >= like.shape[1]:
        rows = torch.cat([part.rows for part in parts]).double()
        values, vectors = torch.linalg.eigh((rows.T * weights) @ rows)
        kept = _largest(values, most)
        basis = vectors.T[kept].to(like.dtype)
        return SecondMoment(basis if out is None else out[: len(kept)].copy_(basis), values[kept], trace)
    # Solved in the rows' span. Scaled rows keep a light row of great length from drowning the others in rounding.
    scale, gram = weights.abs().sqrt(), weights.new_zeros(len(weights), len(weights))
    for block in map(Tensor.double, blocks()):
        gram.addmm_(block, block.T)
    values, vectors = torch.linalg.eigh(gram * scale * scale[:, None])
    spanned = values > 1e-13 * values[-1:]
    lengths, vectors = values[spanned].sqrt(), vectors[:, spanned]
    values, to_basis = lengths.square(), (vectors / lengths).T * scale
    if (weights < 0).any():
        values, rotation = torch.linalg.eigh(((vectors * lengths).T * weights.sign()) @ (vectors * lengths))
        to_basis = rotation.T @ to_basis
    kept = _largest(values, most)
    to_basis = to_basis[kept].to(like.dtype)
    basis = like.new_empty(len(kept), like.shape[1]) if out is None else out[: len(kept)]
    for block, columns in zip(blocks(), basis.split(_COLUMNS_AT_ONCE, dim=1), strict=True):
        columns.copy_(to_basis @ block)
    return SecondMoment(basis, values[kept], trace)


def require_rank(rank: int | None) -> None:
    if rank is not None and (isinstance(rank, bool) or not isinstance(rank, int) or rank < 1):
        raise PMHError(f"`rank`: got {rank!r}, but it must be a whole number of 1 or more, or None to have it chosen.")


class Sketch:
    """Sums weighted rows, fold by fold. Exact while they span no more directions than are ``carried``."""

    def __init__(self, rank: int | None) -> None:
        require_rank(rank)
        self.rank = rank
        self.counts = [0] * FOLDS
        self._folds: list[_Fold] = []

    def add(self, rows: Tensor, weight: float = 1.0, units: Tensor | None = None) -> None:
        """Rows with the same number in ``units`` depend on each other, and stay in one fold."""
        if not self._folds:
            self.shape, self.dtype, width = rows.shape[1:], rows.dtype, rows.shape[1:].numel()
            spare = _SPARE_NUMBERS // width
            self.carried = max((self.rank or MOST_CHOSEN_RANK) + _SPARE_DIRECTIONS, min(spare, width))
            waiting = max(self.carried // 2, min(spare, _MOST_WAITING))
            self._folds = [_Fold(SecondMoment.of(rows[:0]).rows, self.carried, waiting) for _ in range(FOLDS)]
        elif rows.shape[1:] != self.shape:
            raise PMHError(
                f"Samples of shape {tuple(rows.shape[1:])} follow samples of shape {tuple(self.shape)}. Give all the "
                "same shape, or pass `features` that pool them."
            )
        folds = fold_of(sum(self.counts) + torch.arange(len(rows)) if units is None else units)
        for index, fold in enumerate(self._folds):
            self.counts[index] += int((folds == index).sum())
            fold.add(SecondMoment.of(rows[folds == index], weight))

    def moment(self, folds: Sequence[int], scale: float, extra: Sequence[SecondMoment] = ()) -> SecondMoment:
        """The top of ``scale`` times the sum over ``folds``, plus ``extra``."""
        return leading_of_sum([*(self._folds[fold].compressed().scaled(scale) for fold in folds), *extra], self.carried)

    def mean(self, folds: Sequence[int]) -> SecondMoment:
        return self.moment(folds, 1 / max(sum(self.counts[fold] for fold in folds), 1))


class _Fold:
    """Its rows live in one buffer: many large tensors of changing size would fragment the heap."""

    def __init__(self, like: Tensor, carried: int, waiting: int) -> None:
        self._buffer, self._carried = like.new_empty(carried + waiting, like.shape[1]), carried
        self._moment = SecondMoment.of(self._buffer[:0])

    def add(self, new: SecondMoment) -> None:
        added = 0
        while added < len(new.rows):
            held = self._moment if len(self._moment.rows) < len(self._buffer) else self.compressed()
            taken = slice(added, added + len(self._buffer) - len(held.rows))
            weights = torch.cat([held.weights, new.weights[taken]])
            self._buffer[len(held.rows) : len(weights)] = new.rows[taken]
            self._moment = SecondMoment(self._buffer[: len(weights)], weights, held.trace + (added == 0) * new.trace)
            added = taken.stop

    def compressed(self) -> SecondMoment:
        if len(self._moment.rows) > self._carried:
            self._moment = leading_of_sum([self._moment], self._carried, out=self._buffer)
        return self._moment


def fold_of(index: Tensor) -> Tensor:
    """Each run of four goes one to a fold, in a scrambled order, so that rows which take turns are still mixed."""
    scrambled = (index // FOLDS * 2654435761 >> 11) % len(_ORDERS)
    return _ORDERS[scrambled, index % FOLDS]


def _largest(values: Tensor, most: int) -> Tensor:
    kept = values.abs().argsort(descending=True)[:most]
    return kept[values[kept].argsort(descending=True)]
