import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from pmh_lightning._batches.nested import map_tensors, tensors_in


@dataclass(frozen=True)
class Call:
    """A call of the encoder that can be changed and repeated. Arguments go by name, however they were passed."""

    function: Callable[..., Any]
    parameters: tuple[str, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def tensors(self) -> dict[str, Tensor]:
        """By path, in the order of the encoder's signature."""
        named = {**dict(self._named_args()), **self.kwargs}
        return dict(tensors_in({**dict.fromkeys(self.parameters), **named}))

    def map(self, change: Callable[[str, Tensor], Tensor]) -> "Call":
        args = tuple(map_tensors(value, change, name) for name, value in self._named_args())
        return replace(self, args=args, kwargs=map_tensors(self.kwargs, change))

    def cut(self, paths: Collection[str], rows: Tensor | None) -> "Call":
        """The call on ``rows`` of the tensors at ``paths``, or on all rows. An encoder may change it in place."""
        if rows is None:
            return self.map(lambda path, tensor: tensor.clone() if tensor.is_floating_point() else tensor)
        return self.map(lambda path, tensor: tensor[rows] if path in paths else tensor)

    def _named_args(self) -> list[tuple[str, Any]]:
        names = self.parameters + tuple(map(str, range(len(self.parameters), len(self.args))))
        return list(zip(names, self.args, strict=False))


def parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    """Of the parameters that can be passed by position."""
    parameters = inspect.signature(function).parameters.values()
    return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
