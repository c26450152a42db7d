"""Changes a pass at the places where δ is added."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pmh_lightning._batches.nested import copy_back, replaced_at, tensors_in
from pmh_lightning._batches.pooling import first_features
from pmh_lightning._engine.call import Call
from pmh_lightning._engine.current_pass import running
from pmh_lightning._engine.patching import Patch
from pmh_lightning._engine.plan import Site, Sites
from pmh_lightning._engine.site_values import SiteValue
from pmh_lightning.errors import PMHError


class Offset:
    """Adds ``draw(x)`` to ``rows`` of x, or to all of it. If another callback repeats the pass, it gets the same δ.

    Images of several sizes are drawn for one by one, unless ``draw`` ``takes_padding``.
    """

    def __init__(
        self, draw: Callable[[Tensor], Tensor], rows: Tensor | None = None, *, takes_padding: bool = False
    ) -> None:
        self._draw, self._rows, self._takes_padding = draw, rows, takes_padding
        self._drawn: tuple[Tensor, int] | None = None

    def __call__(self, x: Tensor, value: SiteValue | None = None) -> Tensor:
        chosen = x.detach() if self._rows is None else x.detach()[self._rows]
        delta = self._draw(chosen) if value is None or self._takes_padding else value.drawn(self._draw, chosen)
        self._drawn = delta, len(x)
        return self.added_again(x, None)

    def added_again(self, x: Tensor, rows: Tensor | None) -> Tensor:
        """``x`` holds ``rows`` of the batch that δ was drawn for."""
        if self._drawn is None:
            return x
        delta, count = self._drawn
        if rows is None:
            # A clone keeps a layout such as channels last, which ``index_add`` alone would lose.
            return x + delta if self._rows is None else x.clone().index_add_(0, self._rows, delta)
        if self._rows is not None:
            delta = delta.new_zeros(count, *delta.shape[1:]).index_copy(0, self._rows, delta)
        return x + delta[rows]


@dataclass(frozen=True)
class Edit:
    """What is done to the tensor at the site named ``layer``. With ``tokens``, only their positions are changed."""

    change: Callable[[Tensor], Tensor]
    layer: str | None = None
    tokens: Tensor | None = None

    def applied(self, value: SiteValue, is_repeated: bool) -> list[Tensor]:
        if not isinstance(self.change, Offset):
            return value.tensors_from(self.change(value.batch))
        if is_repeated:
            return value.tensors_from(self.change.added_again(value.batch, running.now.rows if running.now else None))
        return value.tensors_from(self.change(value.batch, value))


@contextmanager
def edited(sites: Sites, call: Call, edits: Iterable[Edit], *, is_repeated: bool = False) -> Iterator[Call]:
    """Yields ``call`` with ``edits`` applied. Of a module that is called twice, the first output is edited."""
    with ExitStack() as hooks:
        for edit in (edits := tuple(edits)):
            site = sites[edit.layer]
            if site.module is not None:
                hooks.enter_context(Patch(site.module, "forward", _OutputEditor(site, edit, is_repeated).forward))
                continue
            inputs = call.tensors()
            paths = site.paths_in(inputs)
            if not paths:
                raise PMHError(
                    f"`inject`: this call of the encoder lacks {site}, which its first call had. Pass a submodule "
                    "that every call runs as `inject`."
                )
            given, changed = call, edit.applied(SiteValue(site, [inputs[path] for path in paths]), is_repeated)
            for path, tensor in zip(paths, changed, strict=True):
                call = call.with_tensor(path, tensor)
            # The encoder may store its results in the dict that it is given, for the step to read.
            hooks.callback(copy_back, call.arguments(), given.arguments(), changed)
        yield replace(call, edits=edits)


class _OutputEditor:
    """Edits a module's first output in each pass, which includes the passes of a callback that runs inside ours."""

    def __init__(self, site: Site, edit: Edit, is_repeated: bool) -> None:
        self._site, self._edit, self._is_repeated = site, edit, is_repeated
        self._own_pass = running.now
        self._edited_passes: list[object] = []

    def forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._edited(forward(*args, **kwargs), (args, kwargs))

    @torch.compiler.disable
    def _edited(self, output: Any, inputs: Any) -> Any:
        if running.now in self._edited_passes:
            return output
        self._edited_passes.append(running.now)
        path, x = first_features(output, self._site)
        is_repeated = self._is_repeated or running.now is not self._own_pass
        (changed,) = self._edit.applied(SiteValue(self._site, [x]), is_repeated)
        if self._edit.tokens is not None:
            ids = next(tensors_in(inputs))[1]
            changed = torch.where(torch.isin(ids, self._edit.tokens.to(ids, non_blocking=True))[..., None], changed, x)
        return replaced_at(output, path, changed)
