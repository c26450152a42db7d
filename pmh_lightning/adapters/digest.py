import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor


def digest(tensors: Iterable[tuple[str, Tensor]], text: str = "") -> str:
    """A hash of every byte of the tensors, and of each one's name, shape and type."""
    hashed = hashlib.sha256(text.encode())
    for name, tensor in tensors:
        hashed.update(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
        flat = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format).view(-1)
        hashed.update(flat.view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:32]
