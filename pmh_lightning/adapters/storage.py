"""Files that are whole or absent, and digests of tensors."""

import hashlib
import uuid
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from pmh_lightning.errors import PMHError


def write_whole(path: Path, content: bytes) -> None:
    """Several processes may write one path at once, and any may be killed."""
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            scratch.write_bytes(content)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise PMHError(f"{path} cannot be written ({error.strerror}). Choose a place where you may write.") from error


def digest(tensors: Iterable[tuple[str, Tensor]], text: str = "") -> str:
    """Of every byte, with each tensor's name, shape and type."""
    hashed = hashlib.sha256(text.encode())
    for name, tensor in tensors:
        hashed.update(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
        flat = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format).view(-1)
        hashed.update(flat.view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:32]
