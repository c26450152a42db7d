from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import RandomSampler

from pmh_lightning.errors import PMHError
from pmh_lightning.estimate.spectrum import principal_subspace
from pmh_lightning.nuisance import Subspace

Rows = Tensor | np.ndarray | Iterable[Any]

_ROWS_AT_ONCE = 256


def from_pairs(clean: Rows, shifted: Rows, rank: int | None = None) -> Subspace:
    """The subspace in which ``shifted - clean`` lies, from rows that show the same thing without and with the shift.

    Args:
        clean: A tensor ``(rows, ...)``, or a DataLoader that does not shuffle. Of a batch that is a tuple, the first
            item is taken.
        shifted: The same rows in the same order, shifted.
        rank: How many directions to keep. By default the spectrum is cut at its widest gap, at 64 or fewer.

    >>> clean = torch.zeros(4, 3)
    >>> nuisance = from_pairs(clean, clean + torch.tensor([0.0, 2.0, 0.0]))
    >>> nuisance.basis.abs(), nuisance.sigma
    (tensor([[0., 1., 0.]]), tensor([2.]))
    """
    return principal_subspace(_differences(_batches("clean", clean), _batches("shifted", shifted)), rank)


def _differences(clean: Iterator[Tensor], shifted: Iterator[Tensor]) -> Iterator[Tensor]:
    """Row by row, whatever the two sides' batch sizes."""
    paired = 0
    left, right = next(clean, None), next(shifted, None)
    while left is not None and right is not None:
        if left.shape[1:] != right.shape[1:]:
            raise PMHError(
                f"Rows of clean have shape {tuple(left.shape[1:])} and rows of shifted {tuple(right.shape[1:])}. "
                "Give both the same shape."
            )
        rows = min(len(left), len(right))
        yield right[:rows] - left[:rows]
        paired += rows
        left = left[rows:] if len(left) > rows else next(clean, None)
        right = right[rows:] if len(right) > rows else next(shifted, None)
    if left is not None or right is not None:
        shorter, longer = ("clean", "shifted") if left is None else ("shifted", "clean")
        raise PMHError(f"{shorter} ends after {paired} rows, but {longer} has more. Give one shifted row for each.")


def _batches(name: str, source: Rows) -> Iterator[Tensor]:
    if isinstance(getattr(source, "sampler", None), RandomSampler):
        raise PMHError(f"{name}: this DataLoader shuffles, so its rows cannot be paired. Use shuffle=False.")
    seen = 0
    for item in torch.as_tensor(source).split(_ROWS_AT_ONCE) if isinstance(source, Tensor | np.ndarray) else source:
        batch = item[0] if isinstance(item, tuple | list) else item
        if not isinstance(batch, Tensor) or batch.ndim < 2:
            found = f"shape {tuple(batch.shape)}" if isinstance(batch, Tensor) else f"a {type(batch).__name__}"
            raise PMHError(f"{name}: got {found}, but batches must be tensors (rows, ...), or tuples led by one.")
        if not (finite := batch.flatten(1).isfinite().all(dim=1)).all():
            raise PMHError(f"{name}: row {seen + int(finite.int().argmin())} holds NaN or infinity. Drop or mend it.")
        seen += len(batch)
        # Differences of unsigned pixels would wrap around.
        yield batch.detach().to(torch.promote_types(batch.dtype, torch.float32))
