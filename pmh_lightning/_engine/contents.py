"""What many containers held at one time, and a quick way to tell which of them hold something else now."""

import operator
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, compress
from types import CellType
from typing import Any, NamedTuple


class Saved(NamedTuple):
    """A container, a copy of its contents, its name, and the keys in it whose values need no watching."""

    container: Any
    contents: Any
    name: str
    unwatched: Collection[Any] = ()


class ChangeFinder:
    """A model has hundreds of dicts, and a step compares them three times, so that is done without a Python loop."""

    def __init__(self, saved: Sequence[Saved]) -> None:
        self._saved = saved
        is_dict = [type(each.container) in (dict, OrderedDict) for each in saved]
        self._others = [index for index, plain in enumerate(is_dict) if not plain]
        self._indices = list(compress(range(len(saved)), is_dict))
        self._dicts = [saved[index].container for index in self._indices]
        self._sizes = [len(saved[index].contents) for index in self._indices]
        watched = {i: [key for key in saved[i].contents if key not in saved[i].unwatched] for i in self._indices}
        # An itemgetter of one key gives no tuple, so a lone key is asked for twice.
        self._keys = {index: keys * 2 if len(keys) == 1 else keys for index, keys in watched.items() if keys}
        self._getters = [operator.itemgetter(*keys) for keys in self._keys.values()]
        self._filled = [saved[index].container for index in self._keys]
        self._owners = [index for index, keys in self._keys.items() for _ in keys]
        self._values = [saved[index].contents[key] for index, keys in self._keys.items() for key in keys]

    def changed(self) -> list[int]:
        """The positions of the containers whose contents are not what they were."""
        found = {index for index in self._others if not _holds(*self._saved[index][:2])}
        if (sizes := list(map(len, self._dicts))) != self._sizes:
            found.update(compress(self._indices, map(operator.ne, sizes, self._sizes)))
        try:
            found.update(compress(self._owners, map(operator.is_not, self._values_now(), self._values)))
        except KeyError:
            found.update(index for index in self._indices if not _holds(*self._saved[index][:2]))
        return sorted(found)

    def renewed(self, saved: Sequence[Saved], changed: Iterable[int]) -> "ChangeFinder":
        """The finder for ``saved``, in which the containers at ``changed`` have new values under the same keys."""
        values = self._values.copy()
        for index in filter(self._keys.__contains__, changed):
            start, keys = bisect_left(self._owners, index), self._keys[index]
            values[start : start + len(keys)] = [saved[index].contents[key] for key in keys]
        new = object.__new__(ChangeFinder)
        vars(new).update(vars(self), _saved=saved, _values=values)
        return new

    def _values_now(self) -> Iterator[Any]:
        return chain.from_iterable(map(operator.call, self._getters, self._filled))


def contents_of(container: Any) -> Any:
    if isinstance(container, dict | type):
        return dict(container if isinstance(container, dict) else vars(container))
    if isinstance(container, CellType):
        return [] if container == CellType() else [container.cell_contents]
    return list(container)


def refill(container: Any, contents: Any) -> None:
    """Give a container the ``contents`` that were once copied out of it."""
    if isinstance(container, dict):
        for key in container.keys() - contents.keys():
            del container[key]
        for key, value in contents.items():
            container[key] = value
    elif isinstance(container, type):
        for key in vars(container).keys() - contents.keys():
            delattr(container, key)
        for key, value in contents.items():
            if vars(container).get(key, contents) is not value:
                setattr(container, key, value)
    elif isinstance(container, CellType):
        if contents:
            container.cell_contents = contents[0]
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)


def _holds(container: Any, contents: Any) -> bool:
    now = container if isinstance(container, dict | list) else contents_of(container)
    if len(now) != len(contents):
        return False
    if isinstance(now, dict):
        return all(map(operator.is_, now.values(), contents.values())) and now.keys() == contents.keys()
    return all(map(operator.is_, now, contents))
