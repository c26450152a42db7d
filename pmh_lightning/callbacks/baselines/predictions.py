"""Catches the model's predictions, which may be made outside the encoder."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from pmh_lightning._batches.pooling import first_features
from pmh_lightning.callbacks.injection import Edit, injected
from pmh_lightning.callbacks.patching import Patch
from pmh_lightning.callbacks.rehearsal import Enough, Rehearsal
from pmh_lightning.callbacks.repeats import repeat_state
from pmh_lightning.callbacks.selection import EMBEDDINGS
from pmh_lightning.callbacks.trace import own_parameters
from pmh_lightning.errors import PMHError, require_choice


class Predictions:
    """The first output of the submodule ``name``; by default, of the last that learns a weight matrix in a step."""

    def __init__(self, model: nn.Module, name: str | None) -> None:
        self._modules = dict(model.named_modules(remove_duplicate=False))
        if name is not None:
            require_choice("output", name, self._modules)
        self._name = name

    @contextmanager
    def caught(self, rehearsal: Rehearsal) -> Iterator[Callable[[], Tensor]]:
        """In the user's own pass. Yields a function that gives them afterwards."""
        name, own_pass, found = self._found_name(rehearsal), repeat_state.current, []

        def keep(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            if repeat_state.current is own_pass and _is_learning(output):
                found.append(first_features(output, f"the output of {name!r}")[1].clone())
            return output

        with Patch(self._modules[name], "forward", keep):
            yield partial(self._first, found)

    def rehearsed(self, rehearsal: Rehearsal, edit: Edit) -> Tensor:
        """From a pass of their own, with ``edit`` applied, which ends as soon as they are made."""
        name, found = self._found_name(rehearsal), []

        def keep(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if not _is_learning(output := forward(*args, **kwargs)):
                return output
            found.append(first_features(output, f"the output of {name!r}")[1])
            raise Enough

        with Patch(self._modules[name], "forward", keep):
            rehearsal.run(rehearsal.batch, partial(injected, edit=edit))
        return self._first(found)

    def _first(self, found: list[Tensor]) -> Tensor:
        if not found:
            raise PMHError(f"output: training_step does not call {self._name!r} with gradient. Name the model's head.")
        return found[0] if found[0].element_size() > 2 else found[0].float()

    def _found_name(self, rehearsal: Rehearsal) -> str:
        rehearsal.plan  # noqa: B018 (finding the encoder runs the model, which must not be mistaken for the step)
        if self._name is not None:
            return self._name
        called: list[str] = []

        def note(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if _is_learning(output := forward(*args, **kwargs)):
                called.append(name)
            return output

        with ExitStack() as hooks:
            for name, module in self._modules.items():
                if not isinstance(module, EMBEDDINGS) and _is_layer(module):
                    hooks.enter_context(Patch(module, "forward", partial(note, name)))
            rehearsal.run(rehearsal.batch, lambda plan, call: nullcontext(call))
        if not called:
            raise PMHError("output: no layer with a weight matrix runs in training_step. Name the model's head.")
        self._name = called[-1]
        rank_zero_info(f"The predictions are taken to be the output of {self._name!r}.")
        return self._name


def _is_layer(module: nn.Module) -> bool:
    """A graph convolution keeps its weights in submodules, whose outputs it has yet to pass along the edges."""
    return any(p.ndim > 1 for p in (module.parameters() if hasattr(module, "propagate") else own_parameters(module)))


def _is_learning(output: Any) -> bool:
    """A teacher's predictions are not the model's."""
    return first_features(output, "the model's output")[1].requires_grad
