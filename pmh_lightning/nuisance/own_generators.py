"""The random generators that an augmentation holds, as albumentations and MONAI do. No global seed sets them."""

import gc
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from pmh_lightning.randomness import derive_seed

_KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
#: An augmentation may be a method of an object that holds a whole data set.
_MOST_OBJECTS = 20_000


def generators_in(augmentation: object) -> list[Any]:
    """Those among its attributes, its closure and the globals that its code names, nearest first."""
    reached, seen = [augmentation], {id(augmentation)}
    for value in reached:
        for held in _held_by(value)[: _MOST_OBJECTS - len(reached)]:
            if id(held) not in seen:
                seen.add(id(held))
                reached.append(held)
    return [value for value in reached if isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom)]


@contextmanager
def seeded(generators: list[Any], seed: int) -> Iterator[None]:
    """Each generator starts the block from a seed of its own, and is afterwards as it was."""
    with ExitStack() as undo:
        for index, generator in enumerate(generators):
            own_seed = derive_seed(seed, index)
            if isinstance(generator, torch.Generator):
                undo.callback(generator.set_state, generator.get_state())
                generator.manual_seed(own_seed)
            elif isinstance(generator, random.Random):
                undo.callback(generator.setstate, generator.getstate())
                generator.seed(own_seed)
            elif isinstance(generator, np.random.RandomState):
                undo.callback(generator.set_state, generator.get_state(legacy=False))
                generator.seed(own_seed % 2**32)
            else:
                bits = generator.bit_generator
                undo.callback(setattr, bits, "state", bits.state)
                bits.state = type(bits)(own_seed).state
        yield


def _held_by(value: object) -> list[Any]:
    if isinstance(value, (type, ModuleType, torch.Tensor, *_KINDS)):
        return []
    if isinstance(value, FunctionType):
        named = [value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__]
        return [*(value.__closure__ or ()), *(value.__defaults__ or ()), *named]
    return gc.get_referents(value)
