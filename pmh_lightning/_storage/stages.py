"""The frozen steps that stored models are made of. They need no pickle, no scikit-learn and no Lightning.

A whole model maps encoded inputs to logits of shape ``(batch, classes)``, or to a quantity of shape ``(batch, 1)``.
Stages that only tables or only images have are in those rooms of ``domains``.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Stage(nn.Module):
    """A frozen step of a model, which can be built again from its class's name and its arguments.

    A subclass passes on every argument of its ``__init__`` by name. Each becomes an attribute, and is a tensor, a
    stage, a list of stages or a JSON value. The class's name and its arguments' names are part of the stored format.
    """

    kinds: ClassVar[dict[str, type["Stage"]]] = {}

    def __init_subclass__(cls) -> None:
        Stage.kinds[cls.__name__] = cls

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self._argument_names = list(arguments)
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                self.register_buffer(name, value.detach().cpu().clone(memory_format=torch.contiguous_format))
            elif isinstance(value, list) and value and all(isinstance(item, Stage) for item in value):
                self.add_module(name, nn.ModuleList(value))
            else:
                setattr(self, name, value)
        self.eval()

    def arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._argument_names}


class Constant(Stage):
    """The same ``output``, of shape ``(outputs,)``, for every sample."""

    output: Tensor

    def __init__(self, output: Tensor) -> None:
        super().__init__(output=output)

    def forward(self, x: Tensor) -> Tensor:
        return self.output + torch.zeros_like(x.flatten(1)[:, :1])


class Affine(Stage):
    """``x @ weight.T + bias``."""

    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__(weight=weight, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class Rescale(Stage):
    """``x * scale + shift``, where both are broadcast over a sample."""

    scale: Tensor
    shift: Tensor

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__(scale=scale, shift=shift)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.shift


class ReLU(Stage):
    def forward(self, x: Tensor) -> Tensor:
        return x.relu()


class Projector(Stage):
    """Removes from each sample its part in the span of ``basis``, whose rows are orthonormal."""

    basis: Tensor

    def __init__(self, basis: Tensor) -> None:
        super().__init__(basis=basis.flatten(1))

    def forward(self, x: Tensor) -> Tensor:
        return x - (x.flatten(1) @ self.basis.T @ self.basis).view_as(x)


class Chain(Stage):
    """Applies its stages one after the other."""

    stages: nn.ModuleList

    def __init__(self, *first: Stage, stages: Sequence[Stage] = ()) -> None:
        super().__init__(stages=[*first, *stages])

    def forward(self, x: Tensor) -> Tensor:
        for stage in self.stages:
            x = stage(x)
        return x


class Ensemble(Stage):
    """The logarithm of its members' mean probabilities or, unless it is ``of_classes``, their mean quantity."""

    members: nn.ModuleList
    weights: Tensor
    of_classes: bool

    def __init__(
        self, members: Sequence[Stage], weights: Sequence[float] | Tensor | None = None, of_classes: bool = True
    ) -> None:
        given = torch.ones(len(members)) if weights is None else torch.as_tensor(weights, dtype=torch.float32)
        super().__init__(members=list(members), weights=given, of_classes=of_classes)

    def forward(self, x: Tensor) -> Tensor:
        outputs = torch.stack([member(x) for member in self.members], dim=2)  # (batch, outputs, members)
        shares = self.weights / self.weights.sum()
        if not self.of_classes:
            return (outputs * shares).sum(dim=2)
        # The floor keeps a class that every member rules out finite, so that ensembles can be nested and scored.
        return (outputs.softmax(dim=1) * shares).sum(dim=2).clamp_min(1e-30).log()
