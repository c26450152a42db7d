import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from pmh_lightning.errors import PMHError
from pmh_lightning.metrics.functional.movement import _mean_ratio
from pmh_lightning.metrics.functional.precision import with_float64

_instances = itertools.cycle(range(2**15))  # small enough for torchmetrics to tell neighbours apart


class TableMetric(Metric):
    """A metric whose state is rows of numbers, as wide as the first update makes them.

    The rows are stored flat. A process that saw none then syncs an empty vector of the same kind as the others';
    torchmetrics cannot gather states whose number of dimensions differs.
    """

    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    plot_lower_bound = 0.0

    _least_dtype = torch.float32

    cells: list[Tensor]
    width: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.set_dtype(torch.promote_types(self.dtype, self._least_dtype))
        self.add_state("cells", [], dist_reduce_fx="cat")
        self.add_state("width", torch.tensor(0), dist_reduce_fx="max")
        # A MetricCollection joins the states of metrics that agree after one update, which ours may do by chance.
        self.add_state("instance", torch.tensor(next(_instances)), dist_reduce_fx="max")
        self._first_width = 0  # kept on the host, so that an update never waits for the device

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """The sums follow a module to its device, but not into half precision."""
        given = torch.float32 if self._least_dtype == torch.float64 else self.dtype
        like = fn(torch.zeros(1, dtype=given, device=self.device))
        dtype = torch.promote_types(like.dtype, self._least_dtype)
        device = with_float64(like.device) if dtype == torch.float64 else like.device
        super()._apply(lambda x: x.to(device, dtype if x.is_floating_point() else None), *args, **kwargs)
        self._dtype = dtype
        return self

    def _append(self, rows: Tensor) -> None:
        if self.cells and self._first_width not in (0, rows.shape[1]):
            raise PMHError(
                f"{type(self).__name__}: this update has other layers or features than the ones before it. Give every "
                "update the same layers and widths, or call `reset()` in between."
            )
        self._first_width = rows.shape[1]
        self.width = torch.full_like(self.width, rows.shape[1])
        self.cells.append(rows.detach().flatten().to(self.dtype))

    def _add(self, sums: Tensor) -> None:
        """Keep one row, the sum of all that are given."""
        self._append(sums.reshape(1, -1))
        self.cells = [torch.stack(self.cells).sum(dim=0)]

    def _table(self) -> Tensor:
        if self.width == 0:
            return torch.empty(0, 2, dtype=self.dtype, device=self.device)
        return dim_zero_cat(self.cells).view(-1, int(self.width))

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot one value of the metric, or a sequence of values.

        Args:
            val: A result of ``forward`` or ``compute``, or a list of results. By default it is the result of
                ``compute``.
            ax: The matplotlib axes to draw on. By default a new figure is made.

        Returns:
            The figure and its axes.
        """
        return self._plot(val, ax)


class LayerRatioMetric(TableMetric):
    """The mean over layers of a ratio of two sums, in constant memory."""

    def _sums(self) -> Tensor:
        return self._table().sum(dim=0).view(-1, 2)

    def compute(self) -> Tensor:
        """Compute the metric over all samples seen since the last reset.

        Returns:
            A scalar tensor. If the updates gave several layers, it is the mean over the layers.
        """
        return _mean_ratio(self._sums())
