"""Fused kernels that would hide a layer or lack a derivative."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def without_fused_recurrence(model: nn.Module) -> Iterator[None]:
    """cuDNN's recurrent layers have no backward pass in eval mode, and no second derivative."""
    # cudnn.flags would fail after a user has set an `fp32_precision`, since it reads the older `allow_tf32`.
    before = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = before and not any(isinstance(module, nn.RNNBase) for module in model.modules())
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


@contextmanager
def without_fused_transformers() -> Iterator[None]:
    """In eval mode, torch's transformer layers would skip their submodules, and drop padding in nested tensors."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)
