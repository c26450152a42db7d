"""A summary of a study's data, code and optimiser, so that a resume notices the changes that one step does not show."""

import ast
import hashlib
import inspect
import math
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pmh_lightning.domains.data import TwoDomains
from pmh_lightning.study.running.identity import describe

#: Their code is no part of a user's study.
_LIBRARIES = ("builtins", "abc", "lightning", "pytorch_lightning", "torch", "pmh_lightning", "pmh_tasks")
_WITHOUT_EFFECT = ("num_workers", "download", "pin_memory", "persistent_workers")
#: Of a larger array, such as a file that is mapped into memory, evenly spaced rows are read.
_MOST_VALUES = 10**8
#: Another processor may round a computed input otherwise.
_TOLERANCE = 1e-6


def contents_of(module: LightningModule, data: Any, trainer: Trainer) -> dict[str, Any]:
    """As JSON. Samples that stay on disk are known only by their number, and by the labels that are held in memory."""
    holders = list(data) if isinstance(data, tuple | list) else list(vars(module if data is None else data).values())
    sets = [holder for holder in holders if isinstance(holder, Dataset | DataLoader | Tensor | np.ndarray)]
    if data is None:  # a module's own tensors may be what it has learnt
        sets = [holder for holder in sets if isinstance(holder, Dataset | DataLoader)]
    return {
        "the data": data.digest() if isinstance(data, TwoDomains) else [_sums(array) for array in _arrays(sets)],
        "the code of the module or the data": [_code_digest(type(owner)) for owner in (module, data)],
        "an argument of the module or the data": [_kept_arguments(owner) for owner in (module, data)],
        "the optimiser or its schedule": describe(
            [
                [[group | {"params": None} for group in optimizer.param_groups] for optimizer in trainer.optimizers],
                [
                    [type(c.scheduler).__name__, c.interval, c.scheduler.state_dict()]
                    for c in trainer.lr_scheduler_configs
                ],
            ]
        ),
    }


def changes_in(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [f"{name} has changed" for name in now if not _is_same(before.get(name), now[name])]


def _is_same(before: Any, now: Any) -> bool:
    if isinstance(now, float) and isinstance(before, float):
        return math.isclose(before, now, rel_tol=_TOLERANCE)
    if isinstance(now, list) and isinstance(before, list):
        return len(before) == len(now) and all(map(_is_same, before, now))
    if isinstance(now, dict) and isinstance(before, dict):
        return before.keys() == now.keys() and all(_is_same(before[key], now[key]) for key in now)
    return bool(before == now)


def _arrays(holders: list[Any]) -> Iterator[np.ndarray]:
    """The numbers that data sets hold, at any depth."""
    for holder in holders:
        if isinstance(holder, DataLoader):
            yield from _arrays([holder.dataset])
        elif isinstance(holder, Dataset):
            yield from _arrays(list(vars(holder).values()))
        elif isinstance(holder, Tensor) and holder.layout == torch.strided:
            yield holder.detach().cpu().numpy() if holder.dtype != torch.bfloat16 else holder.float().cpu().numpy()
        elif isinstance(holder, np.ndarray):
            yield holder if holder.dtype.kind in "biuf" else np.array(holder.shape)
        elif isinstance(holder, list | tuple) and holder:
            if all(isinstance(item, int | float) for item in holder):
                yield np.array(holder, dtype=float)
            elif isinstance(holder[0], Dataset | Tensor | np.ndarray):
                yield from _arrays(list(holder))


def _sums(array: np.ndarray) -> list[Any]:
    """Its shape, with an exact digest of whole numbers, or else sums in which each value has a weight of its own."""
    rows = np.atleast_1d(array)[:: max(array.size // _MOST_VALUES, 1)]
    if rows.dtype.kind != "f":
        return [list(array.shape), hashlib.sha256(np.ascontiguousarray(rows).data).hexdigest()]
    sums = []
    for part in np.array_split(rows.reshape(-1), min(max(rows.size // 1000, 1), 64)):
        values = np.nan_to_num(part.astype(float), posinf=0, neginf=0)
        weights = 2 + np.sin(np.arange(len(values)))
        sums.append(float((np.abs(values) + values / 2) @ weights))
    return [list(array.shape), sums]


def _code_digest(kind: type) -> str:
    """Of the methods that the user wrote, without their comments and layout."""
    digest = hashlib.sha256()
    for base in kind.__mro__:
        if base.__module__.partition(".")[0] not in _LIBRARIES:
            for method in filter(inspect.isfunction, vars(base).values()):
                with suppress(OSError, SyntaxError):  # typed at a prompt, or a lambda within a longer line
                    digest.update(ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(method)))).encode())
    return digest.hexdigest()


def _kept_arguments(owner: Any) -> dict[str, Any]:
    """The numbers that it was made with and keeps as attributes, whether or not it saves them as hyperparameters."""
    if owner is None or isinstance(owner, tuple | list):
        return {}
    names = [name for name in inspect.signature(type(owner).__init__).parameters if name not in _WITHOUT_EFFECT]
    kept = {name: vars(owner).get(name, vars(owner).get(f"_{name}")) for name in names}
    return describe({name: value for name, value in kept.items() if isinstance(value, int | float)})
