"""A second pass normalises with the first pass's batch statistics.

With its own, BatchNorm would cancel a shift that all rows share, and would move rows that were not perturbed.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from pmh_lightning.callbacks.patching import Patch, substituted
from pmh_lightning.callbacks.repeats import repeat_state

#: A layer's input, if gradient is to flow through it, and its mean and variance.
_Seen = tuple[Tensor | None, Tensor, Tensor]


class BatchStatistics:
    """What the BatchNorm layers saw in one pass. If ``differentiable``, a replay's gradient flows back through it."""

    def __init__(self, layers: list[_BatchNorm], differentiable: bool) -> None:
        self._layers = [layer for layer in layers if layer.training or layer.running_mean is None]
        self._differentiable = differentiable
        self._seen: list[list[_Seen]] = [[] for _ in self._layers]
        self._pass = repeat_state.current

    def record(self, hooks: ExitStack) -> None:
        for layer, seen in zip(self._layers, self._seen, strict=True):
            hooks.enter_context(Patch(layer, "forward", partial(self._record, layer, seen)))

    def replay(self, hooks: ExitStack) -> None:
        for layer, seen in zip(self._layers, self._seen, strict=True):
            hooks.enter_context(Patch(layer, "forward", partial(_replay, layer, iter(seen))))

    def _record(self, layer: _BatchNorm, seen: list[_Seen], forward: Callable[..., Any], x: Tensor, *args: Any) -> Any:
        if repeat_state.current is not self._pass:
            return forward(x, *args)
        output, mean, unbiased_var = _with_statistics(layer, forward, x, *args)
        count = x.numel() // layer.num_features * _processes(layer)
        seen.append((x if self._differentiable else None, mean, unbiased_var * ((count - 1) / count)))
        return output


def is_synchronised(layer: nn.Module) -> bool:
    return isinstance(layer, nn.SyncBatchNorm) and layer.training and torch.distributed.is_initialized()


def _with_statistics(
    layer: _BatchNorm, forward: Callable[..., Any], x: Tensor, *args: Any
) -> tuple[Any, Tensor, Tensor]:
    """Have the layer write its batch statistics into scratch buffers, since computing them again reads x again."""
    attributes, buffers = layer.__dict__, layer._buffers
    training, momentum, tracks = layer.training, layer.momentum, layer.track_running_stats
    running_mean, running_var, batches = buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
    like = running_mean if running_mean is not None else layer.weight
    dtype = like.dtype if like is not None else torch.promote_types(x.dtype, torch.float32)
    mean, var = (torch.zeros(layer.num_features, dtype=dtype, device=x.device) for _ in range(2))
    # Plain assignments, as torch.compile traces this function.
    attributes["training"], attributes["momentum"], attributes["track_running_stats"] = True, 1.0, True
    buffers["running_mean"], buffers["running_var"] = mean, var
    buffers["num_batches_tracked"] = batches if training and tracks else None
    try:
        output = forward(x, *args)
    finally:
        attributes["training"], attributes["momentum"], attributes["track_running_stats"] = training, momentum, tracks
        buffers["running_mean"], buffers["running_var"] = running_mean, running_var
        buffers["num_batches_tracked"] = batches
    if training and tracks and running_mean is not None and running_var is not None and batches is not None:
        factor: Any = momentum if momentum is not None else 1 / batches.to(dtype)
        # Like the layer's own update, this must not count as a change to a tensor that autograd has saved.
        running_mean.data.lerp_(mean, factor)
        running_var.data.lerp_(var, factor)
    return output, mean, var


def _replay(layer: _BatchNorm, seen: Iterator[_Seen], forward: Callable[..., Any], x: Tensor, *args: Any) -> Any:
    buffers, parameters = _as_fixed(layer, *next(seen))
    with (
        substituted(vars(layer), {"training": False}),
        substituted(layer._buffers, buffers),
        substituted(layer._parameters, parameters),
    ):
        return forward(x, *args)


def _processes(layer: _BatchNorm) -> int:
    return torch.distributed.get_world_size(layer.process_group) if is_synchronised(layer) else 1  # type: ignore[arg-type]


def _as_fixed(layer: _BatchNorm, x: Tensor | None, mean: Tensor, var: Tensor) -> tuple[dict[str, Any], dict[str, Any]]:
    """The buffers and parameters with which the layer, in eval mode, normalises as it did in the first pass."""
    buffers = {"running_mean": mean, "running_var": var}
    if x is None or not (x.requires_grad and torch.is_grad_enabled()):
        return buffers, {}
    # Eval mode gives its statistics no gradient, so theirs goes through a weight and a bias of unchanged value.
    live_mean, live_var = _StatisticsOf.apply(x, mean, var, layer)
    weight = ((var + layer.eps) / (live_var + layer.eps)).sqrt() * (1 if layer.weight is None else layer.weight)
    bias = (0 if layer.bias is None else layer.bias) - weight * (live_mean - mean) * (var + layer.eps).rsqrt()
    return buffers, {"weight": weight, "bias": bias}


class _StatisticsOf(torch.autograd.Function):
    """The known mean and variance of each channel of ``x``, with their gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mean: Tensor, var: Tensor, layer: _BatchNorm) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, mean)
        ctx.layer, ctx.processes = layer, _processes(layer)
        return mean.clone(), var.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        x, mean = ctx.saved_tensors
        stacked = torch.stack(gradients)
        if ctx.processes > 1:
            torch.distributed.all_reduce(stacked, group=ctx.layer.process_group)
        of_mean, of_var = stacked / (x.numel() // len(mean) * ctx.processes)
        shape = (-1,) + (1,) * (x.ndim - 2)
        slope = 2 * of_var
        return torch.addcmul((of_mean - slope * mean).view(shape), x, slope.view(shape)), None, None, None
