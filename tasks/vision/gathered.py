import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat


class Gathered(Metric):
    """A score of the whole set at once. Each sample counts once, though DDP repeats some to even out its ranks."""

    full_state_update = False

    def __init__(self, *columns: str) -> None:
        super().__init__()
        self._columns = ("rows", *columns)
        for name in self._columns:
            self.add_state(name, default=[], dist_reduce_fx="cat")

    def update(self, rows: Tensor, *values: Tensor) -> None:
        for name, value in zip(self._columns, (rows, *values), strict=True):
            getattr(self, name).append(value.float() if value.is_floating_point() else value)

    def gathered(self) -> list[Tensor]:
        """The samples' indices in order, and each column."""
        columns = [dim_zero_cat(getattr(self, name)) for name in self._columns]
        rows, order = columns[0].sort(stable=True)
        is_first = torch.cat([torch.ones_like(rows[:1], dtype=torch.bool), rows.diff() > 0])
        return [column[order[is_first]] for column in columns]
