"""Changes to a model that last for one block.

Methods are replaced on the instance, where a forward hook would not do: ``self.forward(x)`` calls no hooks, and
``torch.compile`` reuses a graph that was traced without them, whereas it guards against a replaced method.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Patch:
    """Inside the ``with`` block, ``owner.name(...)`` is ``wrapper(the method it had, ...)``.

    Patches of one method nest, and may end in any order.
    """

    def __init__(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._attributes, self._name, self._wrapper = vars(owner), name, wrapper
        self._was_own = name in self._attributes  # as it is in a compiled module
        self._inner = getattr(owner, name)

    def __enter__(self) -> None:
        # torch.compile knows a closure by its code. For each new partial or callable object it would compile again.
        def patched(*args: Any, **kwargs: Any) -> Any:
            return self._wrapper(self._inner, *args, **kwargs)

        vars(patched).update(__wrapped__=self._inner, pmh_patch=self)
        self._attributes[self._name] = patched

    def __exit__(self, *exception: object) -> None:
        outer = _patch_behind(self._attributes.get(self._name))
        if outer is not self:
            while outer is not None and (inner := _patch_behind(outer._inner)) is not self:
                outer = inner
            if outer is not None:
                outer._inner, outer._was_own = self._inner, self._was_own
        elif self._was_own:
            self._attributes[self._name] = self._inner
        else:
            del self._attributes[self._name]


def _patch_behind(method: object) -> Patch | None:
    return getattr(method, "pmh_patch", None)


@contextmanager
def substituted(table: dict[str, Any], values: dict[str, Any]) -> Iterator[None]:
    """Give existing entries of a module's attributes, parameters or buffers other values."""
    before = {name: table[name] for name in values}
    table.update(values)
    try:
        yield
    finally:
        table.update(before)
