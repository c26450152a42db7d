"""A second pass normalises with the first pass's batch statistics.

With its own, BatchNorm would cancel a shift that all samples share, and would move samples that were not perturbed.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from pmh_lightning._compat import AnyBatchNorm, batch_norm_with_statistics, buffer_table
from pmh_lightning._engine.current_pass import running
from pmh_lightning._engine.patching import Patch, substituted


class _Seen(NamedTuple):
    """One normalisation: its input, if gradient is to flow through that, its mean and 1 / sqrt(variance + eps)."""

    x: Tensor | None
    mean: Tensor
    inverse_std: Tensor
    #: Under SyncBatchNorm, how many values each channel had on all ranks together.
    total: Tensor | None = None


class BatchStatistics:
    """What the BatchNorm layers saw in one pass. If ``differentiable``, a replay's gradient flows back through it."""

    def __init__(self, layers: Iterable[AnyBatchNorm], differentiable: bool) -> None:
        self._layers = [layer for layer in layers if layer.training or layer.running_mean is None]
        self._differentiable = differentiable
        self._seen: list[list[_Seen]] = [[] for _ in self._layers]
        self._pass = running.now

    def record(self, hooks: ExitStack) -> None:
        for layer, seen in zip(self._layers, self._seen, strict=True):
            is_plain = "forward" not in vars(layer) and not is_synchronised(layer)
            record = partial(self._record, is_plain) if _has_stock_forward(layer) else self._record_subclass
            hooks.enter_context(Patch(layer, "forward", partial(record, layer, seen)))

    def replay(self, hooks: ExitStack) -> None:
        for layer, seen in zip(self._layers, self._seen, strict=True):
            replay = _replay if _has_stock_forward(layer) else _replay_subclass
            hooks.enter_context(Patch(layer, "forward", partial(replay, layer, iter(seen))))

    def _record(
        self, is_plain: bool, layer: AnyBatchNorm, seen: list[_Seen], forward: Callable[..., Any], /, input: Tensor
    ) -> Tensor:
        """This does what the layer's own ``forward`` does, and keeps the statistics."""
        if running.now is not self._pass or input.ndim < 2:
            return forward(input)
        momentum, mean, var = layer.momentum or 0.0, None, None
        if layer.training and layer.track_running_stats and (batches := layer.num_batches_tracked) is not None:
            batches.add_(1)
            mean, var = layer.running_mean, layer.running_var
            momentum = 1 / float(batches) if layer.momentum is None else momentum
        # Other devices' kernels do not agree on which statistics they hand back.
        if is_plain and (input.is_cpu or input.is_cuda) and input.numel() > input.shape[1]:
            found = batch_norm_with_statistics(input, mean, var, layer.weight, layer.bias, momentum, layer.eps)
        else:
            run = partial(_with_buffers, layer, forward, input)
            with _Gathered() if is_synchronised(layer) else nullcontext() as gathered:
                found = _through_buffers(run, input, mean, var, layer.weight, momentum, layer.eps)
            if gathered is not None and gathered.statistics is not None:
                return self._kept(seen, input, found[0], *gathered.statistics)
        return self._kept(seen, input, *found)

    def _record_subclass(
        self, layer: AnyBatchNorm, seen: list[_Seen], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        def normalise(x: Tensor, mean: Any, var: Any, *, momentum: float, eps: float, **options: Any) -> Tensor:
            run = partial(F.batch_norm, x, momentum=1.0, eps=eps, **options)
            return self._kept(seen, x, *_through_buffers(run, x, mean, var, options["weight"], momentum, eps))

        if running.now is not self._pass:
            return forward(*args, **kwargs)
        with _InsteadOfBatchNorm(normalise):
            return forward(*args, **kwargs)

    def _kept(
        self,
        seen: list[_Seen],
        x: Tensor,
        output: Tensor,
        mean: Tensor,
        inverse_std: Tensor,
        count: Tensor | None = None,
    ) -> Tensor:
        if self._differentiable:
            seen.append(_Seen(x, mean.detach(), inverse_std.detach(), count))
        else:
            seen.append(_Seen(None, mean, inverse_std, count))
        return output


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


class _Gathered(TorchFunctionMode):
    """Keeps the statistics that SyncBatchNorm gathers, and their count: ranks may hold different numbers of values."""

    statistics: tuple[Tensor, Tensor, Tensor] | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = function(*args, **kwargs or {})
        if function is torch.batch_norm_gather_stats_with_counts:
            self.statistics = found[0], found[1], args[-1].sum()
        return found


def _has_stock_forward(layer: AnyBatchNorm) -> bool:
    return type(layer).forward in (AnyBatchNorm.forward, nn.SyncBatchNorm.forward)


def _through_buffers(
    run: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """``run`` normalises, and writes the statistics into the two buffers that it is given, so x is read only once."""
    like = next((t for t in (running_mean, weight) if t is not None), None)
    dtype = (x.dtype if x.element_size() > 2 else torch.float32) if like is None else like.dtype
    mean, var = (torch.zeros(x.shape[1], dtype=dtype, device=x.device) for _ in range(2))
    output = run(mean, var)
    if running_mean is not None:
        # Like the layer's own update, this must not count as a change to a tensor that autograd has saved.
        running_mean.data.lerp_(mean, momentum)
        running_var.data.lerp_(var, momentum)
    count = max(x.numel() // x.shape[1], 1)
    return output, mean, (var * ((count - 1) / count) + eps).rsqrt()


def _with_buffers(layer: AnyBatchNorm, forward: Callable[..., Any], x: Tensor, mean: Tensor, var: Tensor) -> Tensor:
    scratch = {"running_mean": mean, "running_var": var, "num_batches_tracked": mean.new_zeros((), dtype=torch.long)}
    with (
        substituted(vars(layer), {"momentum": 1.0, "track_running_stats": True}),
        substituted(buffer_table(layer), scratch),
    ):
        return forward(x)


def _replay(layer: AnyBatchNorm, seen: Iterator[_Seen], forward: Callable[..., Any], /, input: Tensor) -> Tensor:
    return _normalised(input, next(seen), layer.weight, layer.bias, getattr(layer, "process_group", None))


def _replay_subclass(
    layer: AnyBatchNorm, seen: Iterator[_Seen], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    def normalise(x: Tensor, *running_statistics: Any, **options: Any) -> Tensor:
        return _normalised(x, next(seen), options["weight"], options["bias"], None)

    with _InsteadOfBatchNorm(normalise):
        return forward(*args, **kwargs)


def _normalised(x: Tensor, seen: _Seen, weight: Any, bias: Any, group: Any) -> Tensor:
    """``x`` as the first pass would have normalised it. ``group`` holds the processes that may share the statistics."""
    source, mean, inverse_std, count = seen
    scale = inverse_std if weight is None else inverse_std * weight
    if source is not None and source.requires_grad and torch.is_grad_enabled():
        # Eval mode gives its statistics no gradient, so theirs goes through a scale and a bias of unchanged value.
        var = inverse_std.pow(-2)  # with eps in it
        live_mean, live_var = _StatisticsOf.apply(source, mean, var, count, group)
        scale = scale * (var / live_var).sqrt()
        bias = (0 if bias is None else bias) - scale * (live_mean - mean)
    # A variance of one keeps the kernel from rounding the scale again, so a CPU repeats the first pass bit for bit.
    return torch.batch_norm(x, scale, bias, mean, torch.ones_like(mean), False, 0.0, 0.0, torch.backends.cudnn.enabled)


class _StatisticsOf(torch.autograd.Function):
    """The known mean and variance of each channel of ``x``, with their gradients."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mean: Tensor, var: Tensor, count: Tensor | None, group: Any
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, mean)
        ctx.count, ctx.group = count, group
        return mean.clone(), var.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None, None]:
        x, mean = ctx.saved_tensors
        stacked = torch.stack(gradients)
        if ctx.count is not None:
            torch.distributed.all_reduce(stacked, group=ctx.group)
        of_mean, of_var = stacked / (x.numel() // len(mean) if ctx.count is None else ctx.count)
        shape = (-1,) + (1,) * (x.ndim - 2)
        slope = 2 * of_var
        return torch.addcmul((of_mean - slope * mean).view(shape), x, slope.view(shape)), None, None, None, None
