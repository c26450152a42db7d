"""CIFAR-10 in its two official layouts, binary and Python, unpacked or in the archive."""

import io
import pickle
import tarfile
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pmh_lightning.errors import PMHError

_BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
_LAYOUTS = ("cifar-10-batches-bin", "cifar-10-batches-py", "cifar-10-binary.tar.gz", "cifar-10-python.tar.gz")
_RECORD_BYTES = 1 + 3 * 32 * 32


def find(root: Path) -> Path | None:
    """The folder of batch files or the archive: ``root`` itself, or one in it."""
    for path in (root, *(root / name for name in _LAYOUTS)):
        if path.is_file() or any(file.stem in _BATCHES for file in path.glob("*")):
            return path
    return None


def not_found(root: Path) -> PMHError:
    state = "holds no CIFAR-10" if root.exists() else "does not exist"
    return PMHError(
        f"`data.root`: {root} {state}. Give a folder that holds one of {', '.join(_LAYOUTS)} (from "
        "https://www.cs.toronto.edu/~kriz/cifar.html), or pass `--data.download true` to fetch it."
    )


def read(source: Path) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """The training and the test set, each as ``uint8`` images ``(batch, 3, 32, 32)`` and labels."""
    files = _read_archive(source) if source.is_file() else _read_folder(source)
    batches = {PurePosixPath(name).stem: _decode(f"{source}: {name}", data) for name, data in sorted(files.items())}
    missing = [name for name in _BATCHES if name not in batches]
    if missing:
        raise PMHError(f"{source} lacks {', '.join(missing)}. Download or unpack CIFAR-10 again.")
    images, labels = zip(*(batches[name] for name in _BATCHES), strict=True)
    return (torch.cat(images[:-1]), torch.cat(labels[:-1])), (images[-1], labels[-1])


def _is_batch(name: str) -> bool:
    return name.removesuffix(".bin") in _BATCHES


def _read_folder(folder: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in folder.iterdir() if _is_batch(file.name)}


def _read_archive(path: Path) -> dict[str, bytes]:
    """In memory, as the archive's folder may be read-only."""
    try:
        with tarfile.open(path) as archive:
            members = (member for member in archive if _is_batch(PurePosixPath(member.name).name))
            return {member.name: file.read() for member in members if (file := archive.extractfile(member))}
    except (tarfile.TarError, EOFError, OSError) as error:
        raise PMHError(f"{path} is not a whole tar archive. Download CIFAR-10 again.") from error


def _decode(name: str, data: bytes) -> tuple[Tensor, Tensor]:
    try:
        if name.endswith(".bin"):
            records = np.frombuffer(data, np.uint8).reshape(-1, _RECORD_BYTES)
            pixels, labels = records[:, 1:], records[:, 0]
        else:
            batch = _ArrayUnpickler(io.BytesIO(data), encoding="latin1").load()
            pixels, labels = batch["data"], np.array(batch["labels"])
        if not 0 <= labels.min() <= labels.max() <= 9:
            raise ValueError("it has labels outside 0 to 9")
        return torch.tensor(pixels.reshape(len(labels), 3, 32, 32)), torch.tensor(labels, dtype=torch.int64)
    except (ValueError, KeyError, EOFError, pickle.UnpicklingError) as error:
        raise PMHError(f"{name} is not a whole CIFAR-10 batch ({error}). Download or unpack it again.") from error


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and nothing else, so that a data file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        is_array_part = module.split(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        if not is_array_part and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)
