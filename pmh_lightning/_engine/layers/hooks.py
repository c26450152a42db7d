"""The user's forward hooks. One that only watches is left out of a second pass, so that it fires once a step.

Any other may shape the features, so it runs, and what it stores is put back afterwards.
"""

import dis
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

from torch import nn

from pmh_lightning._compat import forward_hook_tables
from pmh_lightning._engine.patching import substituted

HookPlace = tuple[dict[int, Any], int]


def possible_observers(encoder: nn.Module) -> tuple[HookPlace, ...]:
    """The hooks after ``forward`` that cannot return a new output. A trial must show that they change nothing else."""
    tables = [forward_hook_tables(module)[1] for module in encoder.modules() if module is not encoder]
    return tuple((table, key) for table in tables for key, hook in table.items() if _returns_nothing(hook))


@contextmanager
def silenced(hooks: Iterable[HookPlace]) -> Iterator[None]:
    with ExitStack() as undo:
        for table, key in hooks:
            if key in table:
                undo.enter_context(substituted(table, {key: _do_nothing}))
        yield


def _returns_nothing(hook: Any) -> bool:
    """Whether the hook's code can only return None. Returning None on the first batch would not prove that."""
    while isinstance(hook, partial):
        hook = hook.func
    code = getattr(hook, "__code__", None) or getattr(type(hook).__call__, "__code__", None)
    if code is None or str(getattr(hook, "__module__", "")).startswith("torch."):
        return False
    return all(
        (last.opname, last.argval) == ("LOAD_CONST", None) and not this.is_jump_target
        if this.opname == "RETURN_VALUE"
        else this.opname != "RETURN_CONST" or this.argval is None
        for last, this in pairwise(dis.get_instructions(code))
    )


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
