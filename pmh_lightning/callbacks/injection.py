"""Changes a pass at the places where δ is added."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from pmh_lightning._batches.nested import map_tensors, tensors_in
from pmh_lightning._batches.pooling import first_features
from pmh_lightning.callbacks.call import Call
from pmh_lightning.callbacks.patching import Patch
from pmh_lightning.callbacks.plan import Plan, Site
from pmh_lightning.callbacks.repeats import repeat_state
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.nuisance.placed import placements

Apply = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Change:
    """What is done to the tensor at ``layer``, or at the plan's own site; with ``tokens``, at those positions only."""

    apply: Apply
    layer: str | None = None
    tokens: Tensor | None = None


#: A bare function is applied at the plan's own site.
Edit = Apply | list[Change]


def changes(nuisance: Nuisance, make: Callable[[Nuisance], Apply]) -> list[Change]:
    """One for each place where ``nuisance`` acts."""
    return [Change(make(part.nuisance), part.layer, part.tokens) for part in placements(nuisance)]


def perturbing(nuisance: Nuisance, generator: Generator) -> list[Change]:
    """Adds a new δ each time."""
    return changes(nuisance, lambda part: partial(_perturbed, part, generator))


@contextmanager
def injected(plan: Plan, call: Call, edit: Edit | None) -> Iterator[Call]:
    """Yields ``call`` with ``edit`` applied, for a pass whose features are not read."""
    with ExitStack() as hooks:
        yield inject(plan, call, edit, hooks)


def inject(plan: Plan, call: Call, edit: Edit | None, hooks: ExitStack) -> Call:
    """``call``, with ``edit`` applied. Of a module that is called twice, the first output is edited."""
    for change in [Change(edit)] if callable(edit) else edit or []:
        site = plan.site_at(change.layer)
        if site.module is not None:
            hooks.enter_context(Patch(site.module, "forward", _OutputEditor(site, change).forward))
        elif site.name in call.tensors():
            call = call.map(partial(_at_path, site.name, change.apply))
        else:
            raise PMHError(
                f"inject: this call of the encoder lacks {site}, which its first call had. "
                "Name a submodule that every call runs as inject."
            )
    return call


def _perturbed(nuisance: Nuisance, generator: Generator, x: Tensor) -> Tensor:
    return x + nuisance.sample(x.detach(), generator)


def _at_path(wanted: str, apply: Apply, path: str, tensor: Tensor) -> Tensor:
    return apply(tensor) if path == wanted else tensor


class _OutputEditor:
    """Edits a module's first output in each pass, which includes the passes of a callback that runs inside ours."""

    def __init__(self, site: Site, change: Change) -> None:
        self._site, self._change = site, change
        self._edited_passes: list[object] = []

    def forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._edited(forward(*args, **kwargs), (args, kwargs))

    @torch.compiler.disable
    def _edited(self, output: Any, inputs: Any) -> Any:
        if repeat_state.current in self._edited_passes:
            return output
        self._edited_passes.append(repeat_state.current)
        path, x = first_features(output, self._site)
        edited = self._change.apply(x)
        if self._change.tokens is not None:
            ids = next(tensors_in(inputs))[1]
            edited = torch.where(torch.isin(ids, self._change.tokens.to(ids, non_blocking=True))[..., None], edited, x)
        return map_tensors(output, partial(_at_path, path, lambda _: edited))
