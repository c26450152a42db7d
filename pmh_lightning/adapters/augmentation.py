"""Applies a nuisance to a frozen encoder's inputs, or at its layers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pmh_lightning._batches.nested import map_tensors, tensors_in
from pmh_lightning._batches.pooling import first_features
from pmh_lightning._core.randomness import generator_for
from pmh_lightning.adapters.digest import digest
from pmh_lightning.errors import PMHError, require_choice
from pmh_lightning.nuisance import Nuisance, Transform
from pmh_lightning.nuisance.base import Placement, require_nuisance
from pmh_lightning.nuisance.files import as_plain
from pmh_lightning.nuisance.placed import placements

Seed = tuple[int | str, ...]


def as_nuisance(given: Nuisance | Callable[[Tensor], Tensor]) -> Nuisance:
    """A function is called once a row, since most transforms draw their parameters once a call."""
    nuisance: Any = Transform(given, per_row=True) if callable(given) else given
    require_nuisance("nuisance", nuisance)
    return nuisance


class Augmentation:
    """A nuisance, fitted to an encoder and to batches like ``inputs``. Token ids are perturbed at their embedding."""

    def __init__(self, nuisance: Nuisance, encoder: nn.Module, inputs: Any) -> None:
        tensors = dict(tensors_in(inputs))
        self._path = next((path for path, x in tensors.items() if x.is_floating_point()), next(iter(tensors)))
        x = tensors[self._path]
        self._at_inputs: list[Nuisance] = []
        self._at_layers: list[tuple[nn.Module, Placement]] = []
        modules = dict(encoder.named_modules(remove_duplicate=False))
        for part in placements(nuisance):
            if part.layer is not None:
                require_choice("nuisance", part.layer, modules)
                self._at_layers.append((modules[part.layer], part))
            elif part.tokens is None and (x.is_floating_point() or isinstance(part.nuisance, Transform)):
                part.nuisance.check(x)
                self._at_inputs.append(part.nuisance)
            else:
                self._at_layers.append((_embedding(encoder, x), part))
        self._identity = _identity(nuisance) if self._at_layers else ""

    def key(self, seed: Seed) -> str | None:
        """What tells this draw from others with the same inputs, or None if nothing can."""
        return self._identity and f"{self._identity}{seed}"

    def applied(self, inputs: Any, seed: Seed) -> Any:
        def changed(path: str, x: Tensor) -> Tensor:
            if path != self._path:
                return x
            generator = generator_for(x.device, *seed)
            return sum((nuisance.sample(x, generator) for nuisance in self._at_inputs), x)

        return map_tensors(inputs, changed)

    @contextmanager
    def at_layers(self, seed: Seed) -> Iterator[None]:
        with ExitStack() as hooks:
            called: set[int] = set()
            for index, (module, part) in enumerate(self._at_layers):
                hook = partial(_perturb_output, part, seed, index, called)
                hooks.enter_context(module.register_forward_hook(hook))
            yield
        for index, (_, part) in enumerate(self._at_layers):
            if index not in called:
                raise PMHError(
                    f"nuisance: the encoder never calls {part.layer or 'its embedding'}. Name another layer."
                )


def _perturb_output(
    part: Placement, seed: Seed, index: int, called: set[int], module: nn.Module, args: Any, output: Any
) -> Any:
    """Of a module that is called twice, the first output is changed, as under the callback."""
    if index in called:
        return output
    called.add(index)
    wanted, x = first_features(output, f"the output of {part.layer!r}")
    part.nuisance.check(x)
    delta = part.nuisance.sample(x, generator_for(x.device, *seed, index))
    if part.tokens is not None:
        delta = delta * torch.isin(args[0], part.tokens.to(args[0]))[..., None]
    return map_tensors(output, lambda path, tensor: tensor + delta if path == wanted else tensor)


def _embedding(encoder: nn.Module, x: Tensor) -> nn.Module:
    embedding = next((module for module in encoder.modules() if isinstance(module, nn.Embedding)), None)
    if embedding is None or x.dtype not in (torch.int32, torch.int64):
        raise PMHError(
            f"data: this nuisance needs floating-point inputs or token ids for an nn.Embedding, and got {x.dtype}. "
            "Convert images to floats, as in images / 255; AtTokens needs token ids."
        )
    return embedding


def _identity(nuisance: Nuisance) -> str | None:
    try:
        plain = as_plain(nuisance)
    except PMHError:  # it holds code, which may change unseen
        return None
    return digest(tensors_in(plain), repr(map_tensors(plain, lambda path, tensor: path)))
