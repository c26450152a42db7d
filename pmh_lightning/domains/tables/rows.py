"""Rows in memory, from which a batch is taken in one step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate


class TableRows(TensorDataset):
    def __getitems__(self, rows: list[int]) -> "_Picked":
        return _Picked([tensor[torch.as_tensor(rows)] for tensor in self.tensors])


class _Picked(Sequence[Any]):
    """A batch that is collated already, and that any other loader can still read row by row."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, row: Any) -> Any:
        return tuple(tensor[row] for tensor in self.tensors)


def collated(rows: Any) -> Any:
    return rows.tensors if isinstance(rows, _Picked) else default_collate(rows)
