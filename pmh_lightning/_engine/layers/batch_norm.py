"""A second pass normalises with the first pass's batch statistics.

With its own, BatchNorm would cancel a shift that all rows share, and would move rows that were not perturbed.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from pmh_lightning._compat import AnyBatchNorm, buffer_table
from pmh_lightning._engine.current_pass import running
from pmh_lightning._engine.patching import Patch


class _Seen(NamedTuple):
    """What one normalisation was given: its input, if gradient is to flow through that, and its mean and variance."""

    x: Tensor | None
    mean: Tensor
    var: Tensor


class BatchStatistics:
    """What the BatchNorm layers saw in one pass. If ``differentiable``, a replay's gradient flows back through it."""

    def __init__(self, layers: Iterable[AnyBatchNorm], differentiable: bool) -> None:
        self._layers = [layer for layer in layers if layer.training or layer.running_mean is None]
        self._differentiable = differentiable
        self._seen: list[list[_Seen]] = [[] for _ in self._layers]
        self._pass = running.now

    def record(self, hooks: ExitStack) -> None:
        for layer, seen in zip(self._layers, self._seen, strict=True):
            record = self._record if _has_stock_forward(layer) else self._record_subclass
            hooks.enter_context(Patch(layer, "forward", partial(record, layer, seen)))

    def replay(self, hooks: ExitStack) -> None:
        for layer, seen in zip(self._layers, self._seen, strict=True):
            replay = _replay if _has_stock_forward(layer) else _replay_subclass
            hooks.enter_context(Patch(layer, "forward", partial(replay, layer, iter(seen))))

    def _record(self, layer: AnyBatchNorm, seen: list[_Seen], forward: Callable[..., Any], /, input: Tensor) -> Tensor:
        if running.now is not self._pass:
            return forward(input)
        output, mean, unbiased_var = _with_statistics(layer, forward, input)
        seen.append(self._as_seen(input, mean, unbiased_var, _processes(layer)))
        return output

    def _record_subclass(
        self, layer: AnyBatchNorm, seen: list[_Seen], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        def normalise(x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, **options: Any) -> Tensor:
            mean, var = _scratch(x, running_mean, options["weight"])
            output = F.batch_norm(x, mean, var, options["weight"], options["bias"], True, 1.0, options["eps"])
            _update(running_mean, running_var, mean, var, options["momentum"])
            seen.append(self._as_seen(x, mean, var, 1))
            return output

        if running.now is not self._pass:
            return forward(*args, **kwargs)
        with _InsteadOfBatchNorm(normalise):
            return forward(*args, **kwargs)

    def _as_seen(self, x: Tensor, mean: Tensor, unbiased_var: Tensor, processes: int) -> _Seen:
        count = x.numel() // len(mean) * processes
        return _Seen(x if self._differentiable else None, mean, unbiased_var * ((count - 1) / count))


def is_synchronised(layer: nn.Module) -> bool:
    return isinstance(layer, nn.SyncBatchNorm) and layer.training and torch.distributed.is_initialized()


def replayed_buffers(layers: Iterable[AnyBatchNorm]) -> set[int]:
    """The ids of the buffers that a replay neither reads nor writes."""
    return {id(x) for layer in layers if _has_stock_forward(layer) for x in buffer_table(layer).values()}


class _InsteadOfBatchNorm(TorchFunctionMode):
    """A subclass may normalise some of its input, or several parts in turn, so its calls of the function are caught."""

    def __init__(self, normalise: Callable[..., Tensor]) -> None:
        super().__init__()
        self._normalise = normalise

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        uses_batch = function is F.batch_norm and kwargs["training"]
        return (self._normalise if uses_batch else function)(*args, **kwargs or {})


def _has_stock_forward(layer: AnyBatchNorm) -> bool:
    return type(layer).forward in (AnyBatchNorm.forward, nn.SyncBatchNorm.forward)


def _scratch(x: Tensor, *like: Tensor | None) -> tuple[Tensor, Tensor]:
    """Buffers for the kernel to write the batch's statistics into, since computing them again would read x again."""
    dtype = next((t.dtype for t in like if t is not None), torch.promote_types(x.dtype, torch.float32))
    return x.new_zeros(x.shape[1], dtype=dtype), x.new_zeros(x.shape[1], dtype=dtype)


def _update(running_mean: Tensor | None, running_var: Tensor | None, mean: Tensor, var: Tensor, factor: Any) -> None:
    if running_mean is not None and running_var is not None:
        # Like the layer's own update, this must not count as a change to a tensor that autograd has saved.
        running_mean.data.lerp_(mean, factor)
        running_var.data.lerp_(var, factor)


def _with_statistics(layer: AnyBatchNorm, forward: Callable[..., Any], x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    attributes, buffers = layer.__dict__, buffer_table(layer)
    training, momentum, tracks = layer.training, layer.momentum, layer.track_running_stats
    running_mean, running_var, batches = buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
    mean, var = _scratch(x, running_mean, layer.weight)
    # Plain assignments, as torch.compile traces this function.
    attributes["training"], attributes["momentum"], attributes["track_running_stats"] = True, 1.0, True
    buffers["running_mean"], buffers["running_var"] = mean, var
    buffers["num_batches_tracked"] = batches if training and tracks else None
    try:
        output = forward(x)
    finally:
        attributes["training"], attributes["momentum"], attributes["track_running_stats"] = training, momentum, tracks
        buffers["running_mean"], buffers["running_var"] = running_mean, running_var
        buffers["num_batches_tracked"] = batches
    if training and tracks and batches is not None:
        _update(running_mean, running_var, mean, var, momentum if momentum is not None else 1 / batches.to(mean.dtype))
    return output, mean, var


def _replay(layer: AnyBatchNorm, seen: Iterator[_Seen], forward: Callable[..., Any], /, input: Tensor) -> Tensor:
    group = layer.process_group if _processes(layer) > 1 else False
    return _normalised(input, next(seen), layer.weight, layer.bias, layer.eps, group)


def _replay_subclass(
    layer: AnyBatchNorm, seen: Iterator[_Seen], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    def normalise(x: Tensor, *running_statistics: Any, **options: Any) -> Tensor:
        return _normalised(x, next(seen), options["weight"], options["bias"], options["eps"], False)

    with _InsteadOfBatchNorm(normalise):
        return forward(*args, **kwargs)


def _processes(layer: AnyBatchNorm) -> int:
    return torch.distributed.get_world_size(layer.process_group) if is_synchronised(layer) else 1  # type: ignore[arg-type]


def _normalised(x: Tensor, seen: _Seen, weight: Any, bias: Any, eps: float, group: Any) -> Tensor:
    """``x`` as the first pass would have normalised it. ``group`` is False unless processes share the statistics."""
    source, mean, var = seen
    if source is not None and source.requires_grad and torch.is_grad_enabled():
        # Eval mode gives its statistics no gradient, so theirs goes through a weight and a bias of unchanged value.
        live_mean, live_var = _StatisticsOf.apply(source, mean, var, group)
        weight = ((var + eps) / (live_var + eps)).sqrt() * (1 if weight is None else weight)
        bias = (0 if bias is None else bias) - weight * (live_mean - mean) * (var + eps).rsqrt()
    return F.batch_norm(x, mean, var, weight, bias, False, 0.0, eps)


class _StatisticsOf(torch.autograd.Function):
    """The known mean and variance of each channel of ``x``, with their gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mean: Tensor, var: Tensor, group: Any) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, mean)
        ctx.group = group
        return mean.clone(), var.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        x, mean = ctx.saved_tensors
        stacked, processes = torch.stack(gradients), 1
        if ctx.group is not False:
            torch.distributed.all_reduce(stacked, group=ctx.group)
            processes = torch.distributed.get_world_size(ctx.group)
        of_mean, of_var = stacked / (x.numel() // len(mean) * processes)
        shape = (-1,) + (1,) * (x.ndim - 2)
        slope = 2 * of_var
        return torch.addcmul((of_mean - slope * mean).view(shape), x, slope.view(shape)), None, None, None
