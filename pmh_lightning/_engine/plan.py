"""What discovery learns about an encoder from its first call."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from pmh_lightning._compat import AnyBatchNorm
from pmh_lightning._engine.call import Call
from pmh_lightning._engine.layers.padding import Padding


@dataclass(frozen=True)
class Encoder:
    """The method that is run a second time, which is nearly always a module's ``forward``."""

    name: str
    module: nn.Module
    method: str = "forward"

    def can_learn(self, first_input: Tensor) -> bool:
        """Whether a call of it now would be trained, which a teacher's is not."""
        return torch.is_grad_enabled() and (
            first_input.requires_grad or any(p.requires_grad for p in self.module.parameters())
        )

    def __str__(self) -> str:
        if self.method != "forward":
            return repr(f"{self.name}.{self.method}".lstrip("."))
        return repr(self.name) if self.name else "the module itself"


@dataclass(frozen=True)
class Tap:
    """A place where the features φ are read: a module's output, or its input."""

    name: str
    module: nn.Module
    reads_input: bool = False
    #: Heads that other batches may run in its place.
    alternatives: tuple[nn.Module, ...] = ()
    #: Which of several tensors is read, within the output or the first argument. By default it is the first.
    path: str | None = None

    @property
    def label(self) -> str:
        label = f"into {self.name}" if self.reads_input else self.name or "output"
        return f"{label}.{self.path}" if self.path else label

    def __str__(self) -> str:
        return self.described([self.path] if self.path else [])

    def described(self, paths: list[str]) -> str:
        side = ("input" if self.reads_input else "output") + ("s" if len(paths) > 1 else "")
        which = f" {', '.join(map(repr, paths))}" if paths else ""
        return f"the {side}{which} of {repr(self.name) if self.name else 'the module'}"


@dataclass(frozen=True)
class Site:
    """Where δ is added: to a module's output or, without a module, to the encoder's input at the path ``name``.

    A ``*`` in that path stands for every item of a list, or every type of node in a graph.
    """

    name: str
    module: nn.Module | None = None
    #: Whether each item is one sample, as a detector's images are, and not a batch.
    holds_samples: bool = False
    #: Of an input of bytes, whether the encoder gives the same features for the same values as floats.
    takes_floats: bool = False

    @property
    def is_several(self) -> bool:
        return self.module is None and "*" in self.name.split(".")

    def paths_in(self, inputs: Mapping[str, Tensor]) -> list[str]:
        if not self.is_several:
            return [self.name] if self.name in inputs else []
        pattern = re.compile(re.escape(self.name).replace(r"\*", "[^.]+"))
        return list(filter(pattern.fullmatch, inputs))

    def __str__(self) -> str:
        return f"the input {self.name!r}" if self.module is None else f"the output of {self.name!r}"


#: Each site under the name that the client gave it. The default site is under None.
Sites = Mapping[str | None, Site]


@dataclass(frozen=True)
class KnownEffects:
    """What the traced pass changed besides computing its output."""

    #: The lists, dicts and objects that it stored something in, or that hold a tensor that it wrote into.
    containers: tuple[Any, ...] = ()
    #: The tensors that it wrote into, each by its name, or by the id of its container and its key there.
    tensors: frozenset[str | tuple[int, Any]] = frozenset()
    #: Whether it wrote into a tensor of an object that it was given, such as a cache.
    writes_arguments: bool = False


@dataclass(frozen=True)
class Plan:
    """How one encoder is run a second time."""

    model: nn.Module
    encoder: Encoder
    parameters: tuple[str, ...]
    sites: Sites
    taps: tuple[Tap, ...]
    padding: Padding | None
    batch_norms: tuple[AnyBatchNorm, ...]
    effects: KnownEffects
    #: Whether it draws random numbers, and so may also skip a layer.
    is_random: bool
    checkpointed: frozenset[nn.Module]
    #: For each tap, the parameters that come before it.
    upstream: Mapping[Tap, set[nn.Parameter]]
    #: The modules whose weights FSDP gathers while they run.
    units: tuple[nn.Module, ...] = ()
    #: Whether the way to the features needs autograd, as in a model that takes a gradient in ``forward``.
    needs_autograd: bool = False
    #: The forward hooks that only watch, and so are left out of a second pass, each as its table and its key.
    observers: tuple[tuple[dict[int, Any], int], ...] = ()
    #: "masks", "boxes" or "keypoints", if the targets say where in an image things are.
    located_targets: str | None = None
    #: The inputs that hold one entry a sample. There are none if the encoder must see whole batches.
    row_inputs: tuple[str, ...] = ()
    why_whole: str | None = None
    #: An input with one entry a sample, if δ on some samples leaves the others' features alone. It may be set even
    #: where a second pass must take the whole batch, as under dropout.
    sample_input: str | None = None
    #: What the engine has worked out under this plan, and keeps for the next step. A changed plan starts with none.
    memo: dict[type, Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    def has_hidden_site(self) -> bool:
        return any(site.module is not None for site in self.sites.values())

    @property
    def head(self) -> Tap | None:
        """The predictions, if the encoder holds the head."""
        last = self.taps[-1]
        is_head = last.reads_input and any(p.ndim > 1 for p in last.module.parameters())
        return Tap(last.name, last.module, alternatives=last.alternatives) if is_head else None

    def tokens_in(self, call: Call) -> Tensor | None:
        """True where there is no padding, if the encoder takes a mask."""
        return self.padding.tokens(call.tensors()) if self.padding else None

    def reading(self, *taps: Tap) -> "Plan":
        """The same plan with other layers as its features."""
        return replace(self, taps=taps)

    def on_whole_batches(self, reason: str) -> "Plan":
        return replace(self, row_inputs=(), why_whole=reason)

    def with_randomness(self) -> "Plan":
        """The plan for a model that draws random numbers, which repeat only for a batch of the same shape."""
        return replace(self, is_random=True).on_whole_batches("it draws random numbers, as dropout does")

    def with_written(self, names: Iterable[str]) -> "Plan":
        return replace(self, effects=replace(self.effects, tensors=self.effects.tensors.union(names)))

    def __str__(self) -> str:
        groups = [list(taps) for _, taps in groupby(self.taps, lambda tap: tap.name)]
        features = ", ".join(taps[0].described([tap.path for tap in taps if tap.path]) for taps in groups)
        features += f", without {self.padding}" if self.padding else ""
        sites = " and ".join(dict.fromkeys(map(str, self.sites.values())))
        return f"the encoder is {self.encoder}; δ is added to {sites}; φ is {features}"


@dataclass(eq=False)
class Visit:
    """One call of a submodule in a traced pass. ``start`` and ``end`` are ticks of one clock."""

    module: nn.Module
    start: int
    end: int
    is_checkpointed: bool
    #: The flow's nodes for the tensors in its first argument and in its output, by path.
    inputs: dict[str, int]
    outputs: dict[str, int] = field(default_factory=dict)
    #: The paths that a tap without one would read.
    first_input: str | None = None
    first_output: str | None = None
    gives_features: bool = False
    has_gradient: bool = False

    def holds(self, other: "Visit") -> bool:
        return self.start <= other.start and other.end <= self.end


@dataclass(frozen=True)
class Observations:
    """What a client needs to know of the first batch, besides the plan, to accept or refuse an encoder."""

    #: The tensor at each of the plan's sites.
    at_sites: dict[str | None, Tensor]
    shapes: dict[Tap, torch.Size]
    visits: list[Visit]
