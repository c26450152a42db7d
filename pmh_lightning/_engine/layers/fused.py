"""Fused kernels that would hide a layer or lack a derivative."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn


def without_fused_recurrence(model: nn.Module) -> AbstractContextManager[None]:
    """cuDNN's recurrent layers have no backward pass in eval mode, and no second derivative."""
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    return torch.backends.cudnn.flags(enabled=False) if is_recurrent else nullcontext()


@contextmanager
def without_fused_transformers() -> Iterator[None]:
    """In eval mode, torch's transformer layers would skip their submodules, and drop padding in nested tensors."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)
