"""Makes a CPU round as a recent GPU does."""

from typing import Any

import torch
from torch import Tensor

from pmh_lightning._compat import DispatchMode

_ATEN = torch.ops.aten
#: The operations that may multiply in TF32, with the places of their factors.
_FACTORS = {
    _ATEN.convolution.default: (0, 1),
    _ATEN.convolution_backward.default: (0, 1, 2),
    _ATEN.mm.default: (0, 1),
    _ATEN.bmm.default: (0, 1),
    _ATEN.addmm.default: (1, 2),
}


class GpuRounding(DispatchMode):
    """Products round their factors to TF32's 10 bits, and BatchNorm's two kernels differ in their last bit."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = [_as_tf32(x) if index in _FACTORS.get(operation, ()) else x for index, x in enumerate(args)]
        output = operation(*args, **kwargs or {})
        if operation is _ATEN.native_batch_norm.default and not args[5]:
            x, weight, bias, mean, var, _, _, eps = args
            return _normalised(x, weight, bias, mean, var, eps), *output[1:]
        return output


def _as_tf32(x: Tensor) -> Tensor:
    return (x.view(torch.int32) + 0x1000).bitwise_and_(~0x1FFF).view(torch.float32) if x.dtype == torch.float32 else x


def _normalised(x: Tensor, weight: Any, bias: Any, mean: Tensor, var: Tensor, eps: float) -> Tensor:
    shape = (-1,) + (1,) * (x.ndim - 2)
    output = (x - mean.view(shape)) * (var + eps).rsqrt().view(shape)
    output = output if weight is None else output * weight.view(shape)
    return (output if bias is None else output + bias.view(shape)).to(x.dtype)
