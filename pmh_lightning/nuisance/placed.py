"""Nuisances that say where they act. Only a callback, which sees the model, can apply them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Generator, Tensor

from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance.base import Nuisance, Placement, Sum, Wrapper, require_nuisance


class ByLayer(Nuisance):
    """A nuisance for each of several places in a model, all added in the same forward pass.

    Only a callback can apply it, since it needs the model. Its own ``sample`` raises an error.

    Args:
        nuisances: The nuisance for each place. A place is the dotted name of a submodule, whose output is perturbed, or
            ``"input:NAME"`` for one of the encoder's inputs.

    Raises:
        PMHError: If ``nuisances`` is empty or holds anything but nuisances.

    Example:
        >>> from pmh_lightning.nuisance import Isotropic
        >>> ByLayer({"backbone.layer1": Isotropic(0.1), "backbone.layer2": Isotropic(0.05)})
        ByLayer({'backbone.layer1': Isotropic(sigma=0.1), 'backbone.layer2': Isotropic(sigma=0.05)})
    """

    _stored_arguments = ("nuisances",)

    def __init__(self, nuisances: Mapping[str, Nuisance]) -> None:
        if not isinstance(nuisances, Mapping) or not nuisances:
            raise PMHError("`nuisances`: give one or more by layer, as in `ByLayer({'backbone.layer1': nuisance})`.")
        for layer, nuisance in nuisances.items():
            require_nuisance(f"nuisances[{layer!r}]", nuisance)
        self.nuisances = dict(nuisances)

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        raise PMHError(
            "ByLayer acts at several places, so it has no δ for one tensor. Give it to a callback as it is, or draw "
            "from one of its `nuisances`."
        )

    def _inner_nuisances(self) -> Sequence[Nuisance]:
        return list(self.nuisances.values())

    def _around(self, inner: Sequence[Nuisance]) -> Nuisance:
        return ByLayer(dict(zip(self.nuisances, inner, strict=True)))

    def _placements(self) -> list[Placement]:
        return [replace(p, layer=p.layer or name) for name, part in self.nuisances.items() for p in placements(part)]

    def __repr__(self) -> str:
        return f"ByLayer({self.nuisances!r})"


class AtTokens(Wrapper):
    """A nuisance that is added to an embedding layer's output, but only at certain tokens.

    Only a callback can apply it, since it needs the token ids. Its own ``sample`` raises an error.

    Args:
        nuisance: The nuisance that acts on the embeddings.
        tokens: The ids of the tokens whose embeddings are perturbed.

    Raises:
        PMHError: If ``tokens`` is empty.

    Example:
        >>> from pmh_lightning.nuisance import Isotropic
        >>> AtTokens(Isotropic(0.1), tokens=[5, 6, 7])
        AtTokens(Isotropic(sigma=0.1), 3 tokens)
    """

    _stored_arguments = ("nuisance", "tokens")

    def __init__(self, nuisance: Nuisance, tokens: Sequence[int] | Tensor) -> None:
        super().__init__(nuisance)
        self.tokens = torch.as_tensor(tokens, dtype=torch.int64).unique()
        if not len(self.tokens):
            raise PMHError(
                "`tokens`: the list is empty, so nothing would be perturbed. Give the ids of the tokens to perturb."
            )

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        raise PMHError(
            "AtTokens needs the token ids. Give it to a callback as it is, or mask its nuisance's δ yourself."
        )

    def _like(self, nuisance: Nuisance) -> "AtTokens":
        return AtTokens(nuisance, self.tokens)

    def _placements(self) -> list[Placement]:
        return [replace(placement, tokens=self.tokens) for placement in placements(self.nuisance)]

    def __repr__(self) -> str:
        return f"AtTokens({self.nuisance!r}, {len(self.tokens)} tokens)"


def placements(nuisance: Nuisance) -> list[Placement]:
    """The nuisance split by the tensors that it acts on."""
    return nuisance._placements()


def map_placements(nuisance: Nuisance, change: Callable[[Placement], Nuisance]) -> Nuisance:
    """``nuisance`` with another in each of its places."""
    parts = []
    for placement in placements(nuisance):
        part = change(placement)
        part = part if placement.tokens is None else AtTokens(part, placement.tokens)
        parts.append(ByLayer({placement.layer: part}) if placement.layer else part)
    by_layer = {name: n for part in parts if isinstance(part, ByLayer) for name, n in part.nuisances.items()}
    if len(by_layer) == len(parts):
        return ByLayer(by_layer)
    return parts[0] if len(parts) == 1 else Sum(parts)
