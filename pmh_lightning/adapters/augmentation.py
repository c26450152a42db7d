"""Applies a nuisance to a frozen encoder's inputs, or at its layers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pmh_lightning._batches.calling import arguments_for, placed_for
from pmh_lightning._batches.labels import find_inputs
from pmh_lightning._batches.nested import map_tensors, tensors_in
from pmh_lightning._engine import Call, Edit, Site, edited, find_sites
from pmh_lightning.adapters.digest import digest
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import Nuisance, Transform
from pmh_lightning.nuisance.base import Placement, require_nuisance
from pmh_lightning.nuisance.files import as_plain
from pmh_lightning.nuisance.placed import placements
from pmh_lightning.randomness import generator_for

Seed = tuple[int | str, ...]


def as_nuisance(given: Nuisance | Callable[[Tensor], Tensor]) -> Nuisance:
    """A function is called once a sample, since most transforms draw their parameters once a call."""
    nuisance: Any = Transform(given, per_row=True) if callable(given) else given
    require_nuisance("nuisance", nuisance)
    return nuisance


class PlacedNuisance:
    """A nuisance, with the places where it acts on this encoder for batches like ``inputs``.

    The engine chooses those places, as it does for the callback. Only a ``Transform`` may act on whole numbers.
    """

    def __init__(self, nuisance: Nuisance, encoder: nn.Module, inputs: Any) -> None:
        tensors, parts = dict(tensors_in(inputs)), placements(nuisance)
        first = (find_inputs(inputs) or ("",))[0]
        placed = placed_for(encoder, inputs)
        self._call = Call.of(encoder, *arguments_for(encoder, placed))
        paths = {id(tensor): path for path, tensor in tensors_in(placed)}
        self._at_inputs: list[tuple[str, Nuisance]] = []
        self._at_layers: list[tuple[Site, Placement]] = []
        for part in parts:
            is_unplaced = part.layer is None and part.tokens is None
            if is_unplaced and isinstance(part.nuisance, Transform) and not tensors[first].is_floating_point():
                path = first
            elif (site := self._site(encoder, part, tensors[first])).module is None:
                path = paths[id(self._call.tensors()[site.name])]
            else:
                self._at_layers.append((site, part))
                continue
            part.nuisance.check(tensors[path])
            self._at_inputs.append((path, part.nuisance))
        identity = _identity(nuisance) if self._at_layers else ""
        self._identity = identity and identity + repr([site.name for site, _ in self._at_layers])

    def key(self, seed: Seed) -> str | None:
        """What tells this draw from others with the same inputs, or None if nothing can."""
        return self._identity and f"{self._identity}{seed}"

    def applied(self, inputs: Any, seed: Seed) -> Any:
        """``inputs`` under the parts that act before the encoder."""

        def changed(path: str, x: Tensor) -> Tensor:
            generator = generator_for(x.device, *seed)
            moved = sum((nuisance.sample(x, generator) for place, nuisance in self._at_inputs if place == path), x)
            return moved if moved.dtype == x.dtype else moved.round().clamp(0, 255).to(x.dtype)  # bytes

        return map_tensors(inputs, changed)

    def at_layers(self, seed: Seed) -> AbstractContextManager[Any]:
        """Inside the block, the other parts act on the encoder's layers."""
        edits = [
            Edit(partial(_perturbed, part.nuisance, (*seed, index)), part.layer, part.tokens)
            for index, (_, part) in enumerate(self._at_layers)
        ]
        return edited({part.layer: site for site, part in self._at_layers}, self._call, edits)

    def _site(self, encoder: nn.Module, part: Placement, x: Tensor) -> Site:
        are_ids = x.dtype in (torch.int32, torch.int64)
        if part.layer is None and not are_ids and (part.tokens is not None or not x.is_floating_point()):
            raise PMHError(
                "`data`: this nuisance needs floating-point inputs or token ids for an nn.Embedding, and got "
                f"{x.dtype}. Convert images to floats, as in `images / 255`. AtTokens needs token ids."
            )
        return find_sites(encoder, self._call, [part.layer])[part.layer]


def _perturbed(nuisance: Nuisance, seed: Seed, x: Tensor) -> Tensor:
    nuisance.check(x)
    return x + nuisance.sample(x, generator_for(x.device, *seed))


def _identity(nuisance: Nuisance) -> str | None:
    try:
        plain = as_plain(nuisance)
    except PMHError:  # it holds code, which may change unseen
        return None
    return digest(tensors_in(plain), repr(map_tensors(plain, lambda path, tensor: path)))
