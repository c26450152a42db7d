import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from pmh_lightning._batches.nested import map_tensors, replaced_at, tensors_in
from pmh_lightning._compat import uncompiled


@dataclass(frozen=True)
class Call:
    """A call of the encoder that can be changed and repeated. Arguments go by name, however they were passed."""

    function: Callable[..., Any]
    parameters: tuple[str, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: The edits that act on this call, which must act again if another callback repeats it.
    edits: tuple[Any, ...] = ()

    @staticmethod
    def of(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        return Call(model, parameter_names(uncompiled(model).forward), args, kwargs)

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def arguments(self) -> dict[str, Any]:
        """The arguments by name, in the order of the encoder's signature."""
        named = {**dict(self._named_args()), **self.kwargs}
        return {name: named[name] for name in (*self.parameters, *named) if name in named}

    def tensors(self) -> dict[str, Tensor]:
        """The tensors in the arguments, each under its dotted path."""
        return dict(tensors_in(self.arguments()))

    def device(self) -> torch.device:
        return next(tensors_in(self.arguments()))[1].device

    def map(self, change: Callable[[str, Tensor], Tensor]) -> "Call":
        args = tuple(map_tensors(value, change, name) for name, value in self._named_args())
        return replace(self, args=args, kwargs=map_tensors(self.kwargs, change))

    def with_tensor(self, path: str, tensor: Tensor) -> "Call":
        """The call with another tensor at ``path``. Only the containers on the way to it are copies."""
        args = tuple(replaced_at(value, path, tensor, name) for name, value in self._named_args())
        return replace(self, args=args, kwargs=replaced_at(self.kwargs, path, tensor))

    def copy(self) -> "Call":
        """The same call on copies of its features, which an encoder may change in place."""
        return self.map(
            lambda path, tensor: tensor.clone() if tensor.is_floating_point() or tensor.dtype == torch.uint8 else tensor
        )

    def cut(self, paths: Collection[str], rows: Tensor | None) -> "Call":
        """A copy of the call on ``rows`` of the tensors at ``paths``, or on all samples."""
        return self.copy() if rows is None else self.map(lambda path, x: x[rows] if path in paths else x)

    def _named_args(self) -> list[tuple[str, Any]]:
        names = self.parameters + tuple(map(str, range(len(self.parameters), len(self.args))))
        return list(zip(names, self.args, strict=False))


def parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    """The names of the parameters that can be passed by position."""
    parameters = inspect.signature(function).parameters.values()
    return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
