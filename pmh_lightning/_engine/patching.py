"""Changes to a model that last for one block.

Methods are replaced on the instance, where a forward hook would not do: ``self.forward(x)`` calls no hooks, and
``torch.compile`` reuses a graph that was traced without them, whereas it guards against a replaced method.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType
from typing import Any


class StopPass(BaseException):
    """Ends a pass of ours early. A model's ``except Exception`` does not catch it."""


class Patch:
    """Inside the ``with`` block, ``owner.name(...)`` is ``wrapper(the method it had, ...)``.

    Patches of one method nest, and may end in any order. A copy or a pickle of the owner has none of them.
    """

    def __init__(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._owner, self._name, self._wrapper = owner, name, wrapper
        self._attributes = vars(owner)
        self._was_own = name in self._attributes  # as it is in a compiled module
        self._inner = getattr(owner, name)

    def __enter__(self) -> None:
        # torch.compile knows a closure by its code. For each new partial or callable object it would compile again.
        def patched(*args: Any, **kwargs: Any) -> Any:
            return self._wrapper(self._inner, *args, **kwargs)

        patched.__dict__ = {"__wrapped__": self._inner, "pmh_patch": self}
        self._attributes[self._name] = patched
        self._copier = _CleanCopier.hold(self._owner)

    def __exit__(self, *exception: object) -> None:
        self._copier.release()
        outer = _patch_behind(self._attributes.get(self._name))
        if outer is self:
            self.lift()
            return
        while outer is not None and (inner := _patch_behind(outer._inner)) is not self:
            outer = inner
        if outer is not None:
            outer._inner, outer._was_own = self._inner, self._was_own

    def lift(self) -> None:
        """Take the outermost patch off its owner."""
        if self._was_own:
            self._attributes[self._name] = self._inner
        else:
            del self._attributes[self._name]


class _CleanCopier:
    """Stands in for the method that copies a patched object. The copy's patches would go on running the original."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name, self._patches = owner, name, 0

    @staticmethod
    def hold(owner: object) -> "_CleanCopier":
        name = "__deepcopy__" if hasattr(type(owner), "__deepcopy__") else "__reduce_ex__"
        if (copier := vars(owner).get(name)) is None:
            copier = vars(owner)[name] = _CleanCopier(owner, name)
        copier._patches += 1
        return copier

    def release(self) -> None:
        self._patches -= 1
        if not self._patches:
            vars(self._owner).pop(self._name, None)

    def __call__(self, protocol_or_memo: Any) -> Any:
        attributes = vars(self._owner)
        patched = dict(attributes)
        try:
            del attributes[self._name]
            for name in list(attributes):
                while (patch := _patch_behind(attributes.get(name))) is not None:
                    patch.lift()
            found = getattr(self._owner, self._name)(protocol_or_memo)
            # The state that is reduced to may be the very dict that the patches are about to return to.
            return tuple(dict(p) if p is attributes else p for p in found) if isinstance(found, tuple) else found
        finally:
            attributes.update(patched)


def is_patch(attribute: object) -> bool:
    return type(attribute) is _CleanCopier or _patch_behind(attribute) is not None


def _patch_behind(method: object) -> Patch | None:
    return method.__dict__.get("pmh_patch") if type(method) is FunctionType else None


@contextmanager
def substituted(table: dict[Any, Any], values: Mapping[Any, Any]) -> Iterator[None]:
    """Give existing entries of a module's attributes, parameters, buffers or hooks other values."""
    before = {name: table[name] for name in values}
    try:
        for name, value in values.items():  # TorchScript's tables have no update
            table[name] = value
        yield
    finally:
        for name, value in before.items():
            table[name] = value
