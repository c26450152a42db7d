"""Jacobian-vector products that can be differentiated in turn, which torch's own cannot for some common layers."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from pmh_lightning._compat import DispatchMode


@contextmanager
def forward_mode() -> Iterator[None]:
    """The fused attention kernels have no forward-mode derivative, so the plain one is used."""
    _load_derivatives()
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH), _NormsWrittenOut(), _OutOfPlace():
        yield


def with_tangent(x: Tensor, direction: Tensor) -> Tensor:
    """``x``, moving along ``direction`` as well as along any that it moves already."""
    return x + forward_ad.make_dual(torch.zeros_like(x), direction.to(x).expand_as(x).clone())


@cache
def _load_derivatives() -> None:
    """torch scripts some of them on first use, and warns the user that scripting is deprecated."""
    with warnings.catch_warnings(action="ignore"), forward_ad.dual_level():
        forward_ad.make_dual(torch.zeros(1), torch.zeros(1))


class _OutOfPlace(DispatchMode):
    """Softmax's tangent is computed in place, which spoils the backward pass, unless some dispatch mode is active."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})


class _NormsWrittenOut(TorchFunctionMode):
    """The fused norms' tangents hold the mean and variance constant, so their gradients are silently wrong."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _WRITTEN_OUT.get(func, func)(*args, **kwargs or {})


def _standardised(x: Tensor, dims: list[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    precise = x.to(torch.promote_types(x.dtype, torch.float32))
    centred = precise - precise.mean(dims, keepdim=True)
    result = centred * (centred.square().mean(dims, keepdim=True) + eps).rsqrt()
    result = result if weight is None else result * weight
    return (result if bias is None else result + bias).to(x.dtype)


def _by_channel(x: Tensor, values: Tensor | None) -> Tensor | None:
    return None if values is None else values.view(-1, *[1] * (x.ndim - 2))


# These take their arguments as torch.nn.functional hands them to a mode.
def _layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return _standardised(x, list(range(-len(shape), 0)), weight, bias, eps)


def _instance_norm(x: Tensor, **options: Any) -> Tensor:
    if not options["use_input_stats"]:
        return F.instance_norm(x, **options)
    weight, bias = (_by_channel(x, options[name]) for name in ("weight", "bias"))
    return _standardised(x, list(range(2, x.ndim)), weight, bias, options["eps"])


def _batch_norm(x: Tensor, mean: Tensor | None, var: Tensor | None, **options: Any) -> Tensor:
    if not options["training"]:
        return F.batch_norm(x, mean, var, **options)
    weight, bias = (_by_channel(x, options[name]) for name in ("weight", "bias"))
    return _standardised(x, [0, *range(2, x.ndim)], weight, bias, options["eps"])


_WRITTEN_OUT: dict[Any, Callable[..., Tensor]] = {
    F.layer_norm: _layer_norm,
    F.instance_norm: _instance_norm,
    F.batch_norm: _batch_norm,
}
