"""Catches the output of one layer, which may lie outside the encoder."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, autograd, nn

from pmh_lightning._batches.calling import call_with
from pmh_lightning._batches.pooling import first_features
from pmh_lightning._engine.current_pass import running
from pmh_lightning._engine.discovery.names import EMBEDDINGS
from pmh_lightning._engine.discovery.trace import own_parameters
from pmh_lightning._engine.dry_run import DryRun
from pmh_lightning._engine.edits import Edit
from pmh_lightning._engine.patching import Patch, StopPass
from pmh_lightning._engine.step_callback import loss_of
from pmh_lightning.errors import PMHError, require_choice
from pmh_lightning.randomness import generator_for

_FEWEST_PROBES = 16
_NAME_THE_HEAD = "Pass the name of the model's head as `output`."


def layer_output(model: nn.Module, name: str, inputs: Any) -> Tensor | None:
    """The first output of the submodule ``name``, from a pass that ends there, or None if it is not called."""
    found = []

    def keep(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        found.append(first_features(forward(*args, **kwargs), f"the output of {name!r}")[1])
        raise StopPass

    with Patch(model.get_submodule(name), "forward", keep), suppress(StopPass):
        call_with(model, inputs)
    return found[0] if found else None


class Predictions:
    """The first output of the submodule ``name``; by default, of the last that learns a weight matrix in a step."""

    def __init__(self, model: nn.Module, name: str | None, advice: str = _NAME_THE_HEAD) -> None:
        self._advice = advice
        self._modules = dict(model.named_modules(remove_duplicate=False))
        if name is not None:
            require_choice("output", name, self._modules)
        self._name = name

    @contextmanager
    def shown_to(self, watch: Callable[[Tensor], None], dry_run: DryRun) -> Iterator[None]:
        """Inside the block, ``watch`` is given the predictions of each pass that learns, as soon as they are made."""
        name = self.name_in(dry_run)

        def show(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if _is_learning(output := forward(*args, **kwargs)):
                watch(first_features(output, f"the output of {name!r}")[1])
            return output

        with Patch(self._modules[name], "forward", show):
            yield

    @contextmanager
    def caught(self, dry_run: DryRun) -> Iterator[Callable[[], Tensor]]:
        """Catch the predictions in the user's own pass. Yields a function that gives them afterwards."""
        own_pass, found = running.now, []

        def keep(predictions: Tensor) -> None:
            if running.now is own_pass:
                found.append(predictions.clone())

        with self.shown_to(keep, dry_run):
            yield partial(self._first, found)

    def from_dry_run(self, dry_run: DryRun, edits: Iterable[Edit] = ()) -> Tensor:
        """The predictions from a pass of their own, with ``edits`` applied, which ends as soon as they are made."""
        found = []

        def keep(predictions: Tensor) -> None:
            found.append(predictions)
            raise StopPass

        with self.shown_to(keep, dry_run):
            dry_run.run_edited(dry_run.batch, edits)
        return self._first(found)

    def probed(self, dry_run: DryRun) -> tuple[Tensor, Tensor] | None:
        """Predictions that are scattered at random, and the loss's gradient at them times the batch's size.

        They show the shape of the loss, which a new head's nearly equal ones would not. None means that it has none.
        """
        generator, gradients = generator_for(dry_run.device, "probe"), []
        outputs: list[Tensor] = []
        found: list[Tensor] = []

        def scatter(x: Tensor) -> None:
            x.data.normal_(generator=generator)
            found.append(x)

        while sum(map(len, outputs)) < _FEWEST_PROBES:
            found.clear()
            with self.shown_to(scatter, dry_run):
                loss = loss_of(dry_run.run(dry_run.batch))
            if loss is None or not loss.requires_grad or not found or found[0].ndim < 2 or not len(found[0]):
                return None
            (gradient,) = autograd.grad(loss, found[0], allow_unused=True)
            if gradient is None:
                return None
            outputs.append(found[0].detach())
            gradients.append(len(gradient) * gradient)
        return torch.cat(outputs), torch.cat(gradients)

    def _first(self, found: list[Tensor]) -> Tensor:
        if not found:
            raise PMHError(f"`training_step` does not call {self._name!r} with gradient. {self._advice}")
        return found[0] if found[0].element_size() > 2 else found[0].float()

    def name_in(self, dry_run: DryRun) -> str:
        dry_run.discover()  # this runs the model, which must not be mistaken for the step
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
            dry_run.run(dry_run.batch)
        if not called:
            raise PMHError(f"The step runs no layer with a weight matrix. {self._advice}")
        self._name = called[-1]
        rank_zero_info(f"The predictions are taken to be the output of {self._name!r}.")
        return self._name


def _is_layer(module: nn.Module) -> bool:
    """A graph convolution keeps its weights in submodules, whose outputs it has yet to pass along the edges."""
    return any(p.ndim > 1 for p in (module.parameters() if hasattr(module, "propagate") else own_parameters(module)))


def _is_learning(output: Any) -> bool:
    """A teacher's predictions are not the model's."""
    return first_features(output, "the model's output")[1].requires_grad
