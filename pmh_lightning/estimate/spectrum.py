"""From a stream of difference vectors to the top of their second moment."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import Subspace

_MOST_CHOSEN_RANK = 64
_SPARE_DIRECTIONS = 32
_ROWS_PER_UPDATE = 256
# Eigenvalues this far below the largest are single-precision rounding, and count as zero.
_ROUNDING = 1e-10


def principal_subspace(differences: Iterable[Tensor], rank: int | None) -> Subspace:
    """The top eigenvectors of E[δδᵀ], with σ the root of each eigenvalue, from batches ``(rows, ...)`` of δ.

    Only the leading directions are carried from batch to batch, so memory is O(rank · d). The result is exact when
    the differences span no more directions than are carried.
    """
    if rank is not None and (not isinstance(rank, int) or rank < 1):
        raise PMHError(f"rank: got {rank!r}, but it must be a whole number of 1 or more, or None to have it chosen.")
    carried = (rank or _MOST_CHOSEN_RANK) + _SPARE_DIRECTIONS
    pending: list[Tensor] = []
    rows = 0
    for batch in differences:
        if rows == 0:
            shape, dtype = batch.shape[1:], batch.dtype
        elif batch.shape[1:] != shape:
            raise PMHError(f"Rows of shape {tuple(batch.shape[1:])} follow rows of {tuple(shape)}. Give one shape.")
        rows += len(batch)
        for chunk in batch.cpu().flatten(1).split(_ROWS_PER_UPDATE):
            pending.append(chunk.double())
            if sum(map(len, pending)) >= carried + _ROWS_PER_UPDATE:
                pending = [_leading_rows(torch.cat(pending), carried)]
    if rows == 0:
        raise PMHError("There are no rows to estimate from. Give at least one pair.")

    leading = _leading_rows(torch.cat(pending), carried)
    lengths = leading.norm(dim=1)
    eigenvalues = lengths.square() / rows
    found = int((eigenvalues > _ROUNDING * eigenvalues[0]).sum())
    if found == 0:
        raise PMHError("Every difference is zero, so there is no nuisance to estimate. Are the two sides the same?")
    if rank is not None and rank > found:
        raise PMHError(f"rank: got {rank}, but the differences span {found} directions. Give at most {found}.")
    # The spectrum ends in a true zero only if more rows, and more coordinates, could have shown another direction.
    gaps = (eigenvalues[: found - 1] / eigenvalues[1:found]).tolist() + [math.inf] * (found < len(eigenvalues))
    rank = rank or _rank_at_widest_gap(gaps[:_MOST_CHOSEN_RANK])
    basis = (leading[:rank] / lengths[:rank, None]).unflatten(1, shape).to(dtype)
    return Subspace(basis, eigenvalues[:rank].sqrt(), eigengap=gaps[rank - 1] if rank <= len(gaps) else math.inf)


def _rank_at_widest_gap(gaps: list[float]) -> int:
    return gaps.index(max(gaps)) + 1 if gaps else 1


def _leading_rows(rows: Tensor, most: int) -> Tensor:
    """Up to ``most`` orthogonal rows, longest first, with the same leading second moment as ``rows``."""
    rotation = torch.linalg.eigh(rows @ rows.T).eigenvectors.flip(1)
    return rotation[:, : min(most, rows.shape[1])].T @ rows
