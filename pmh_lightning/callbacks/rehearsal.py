"""Runs the user's ``training_step`` off the record: only it knows how a batch becomes the encoder's input."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from pmh_lightning._batches.labels import find_inputs
from pmh_lightning._batches.loaders import training_rows
from pmh_lightning._batches.nested import cloned, map_tensors, tensors_in
from pmh_lightning._core.randomness import forked
from pmh_lightning.callbacks.call import Call
from pmh_lightning.callbacks.injection import Change, injected
from pmh_lightning.callbacks.patching import Patch, substituted
from pmh_lightning.callbacks.plan import Plan
from pmh_lightning.callbacks.repeats import repeating
from pmh_lightning.callbacks.sandbox import sandboxed
from pmh_lightning.callbacks.step import loss_of
from pmh_lightning.callbacks.watcher import EncoderWatcher, Handler, first_call_only
from pmh_lightning.errors import PMHError


class Enough(BaseException):
    """Ends a rehearsal early. A model's ``except Exception`` does not catch it."""


class Rehearsal:
    """Made in a hook, when no callback has wrapped the step. ``batch`` is the training batch at hand."""

    def __init__(self, trainer: Trainer, watcher: EncoderWatcher, batch: Any, batch_idx: int = 0) -> None:
        self.trainer, self.module, self.batch = trainer, trainer.lightning_module, batch
        self._watcher, self._step = watcher, self.module.training_step
        if "dataloader_iter" in inspect.signature(self._step).parameters:
            raise PMHError("This needs to run training_step on batches of its own, so the step must take a batch.")
        self._index = (batch_idx,) if is_param_in_hook_signature(self._step, "batch_idx", min_args=2) else ()
        self._template: Any = None

    @property
    def plan(self) -> Plan:
        if self._watcher.plan is None:
            self.read(self.batch)
        assert self._watcher.plan is not None
        return self._watcher.plan

    def run(self, batch: Any, handler: Handler) -> Any:
        """What the step returns, unless ``Enough`` ends it. ``handler`` gets its first call of the encoder."""
        module = self.module
        trainable = {parameter: parameter.requires_grad for parameter in module.parameters()}
        copy = cloned(batch)
        try:
            with (
                sandboxed(module, module.device),
                repeating(),
                torch.enable_grad(),  # the watcher knows the encoder from a teacher by its gradient
                self.trainer.precision_plugin.train_step_context(),
                Patch(module, "manual_backward", _refuse_backward),
                suppress(Enough),
                self._watcher.watching(first_call_only(handler)),
            ):
                output = self._step(copy, *self._index)
                self._watcher.require_found("training_step")
                return output
            return None
        finally:
            for parameter, requires_grad in trainable.items():  # the step may have toggled an optimiser
                parameter.requires_grad_(requires_grad)

    def read(self, batch: Any, layer: str | None = None) -> tuple[Tensor, Tensor | None]:
        """The tensor that δ would be added to and, if the encoder takes a padding mask, where it has tokens."""
        if (reading := self.try_to_read(batch, layer)) is None:
            raise PMHError("training_step did not reach the place where δ is added. It must do so for every batch.")
        return reading

    def try_to_read(self, batch: Any, layer: str | None = None) -> tuple[Tensor, Tensor | None] | None:
        """None if the step skips this batch."""
        found: list[tuple[Tensor, Tensor | None]] = []

        def handler(plan: Plan, call: Call) -> Any:
            def keep(x: Tensor) -> NoReturn:
                found.append((x.detach(), plan.tokens_in(call)))
                raise Enough

            return injected(plan, call, [Change(keep, layer)])

        self.run(batch, handler)
        return found[0] if found else None

    def loss_by_delta(self, batch: Any, layer: str | None = None) -> Callable[[Tensor], Tensor]:
        """The step's loss as a function of δ."""

        def loss(delta: Tensor) -> Tensor:
            found = loss_of(self.run(batch, partial(injected, edit=[Change(lambda x: x + delta, layer)])))
            return 0 * delta.sum() if found is None else found  # a batch that the step skips

        return loss

    def prepared(self, batch: Any) -> Any:
        """A batch from a loader, as the step would get it. What it lacks, such as labels, is a training batch's."""
        template = self._raw_batch()
        floats = {path: x.dtype for path, x in tensors_in(template) if x.is_floating_point()}
        batch = map_tensors(  # NumPy's arrays are of double precision
            _completed(batch, template),
            lambda path, x: x.to(floats.get(path, x.dtype)) if x.dtype == torch.float64 else x,
        )
        batch = self.trainer.precision_plugin.convert_input(batch)
        return self.trainer.strategy.batch_to_device(self.module._on_before_batch_transfer(batch))

    @contextmanager
    def steady(self) -> Iterator[None]:
        """Without dropout, and with one training batch's statistics: each batch's own would hide a domain's shift."""
        plan = self.plan
        # The step itself stays in training mode, as it may branch on that.
        with sandboxed(self.module, self.module.device), Patch(self.module, "forward", self._without_dropout):
            for module in self.module.modules():
                if isinstance(module, _BatchNorm):
                    module.momentum = 1.0
                elif isinstance(module, nn.RNNBase):
                    module.dropout = 0.0  # cuDNN has no backward pass in eval mode
                elif module is not self.module:
                    module.training = False
            if plan.batch_norms:
                self.run(self.batch, self._keeping_statistics)
                for layer, (mean, var) in self._statistics.items():
                    layer.running_mean, layer.running_var, layer.training = mean, var, False
            yield

    def _without_dropout(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with substituted(vars(self.module), {"training": False}):
            return forward(*args, **kwargs)

    @contextmanager
    def _keeping_statistics(self, plan: Plan, call: Call) -> Iterator[Call]:
        yield call
        self._statistics = {layer: (layer.running_mean, layer.running_var) for layer in plan.batch_norms}
        raise Enough

    def _raw_batch(self) -> Any:
        if self._template is None:
            rows = training_rows(self.trainer)
            with forked(self.module.device):
                self._template = rows.batch(torch.arange(min(2, len(rows.dataset)))) if rows else self.batch
        return self._template


def _completed(batch: Any, template: Any) -> Any:
    found, wanted = find_inputs(batch), find_inputs(template)
    if found is None or wanted is None or not isinstance(template, tuple | list | Mapping):
        return batch[0] if isinstance(batch, tuple | list) and isinstance(template, Tensor) else batch
    first, (inputs_path, inputs) = found[1], wanted

    def filler(path: str, tensor: Tensor) -> Tensor:
        return tensor[torch.arange(len(first)) % len(tensor)] if tensor.shape[:1] == inputs.shape[:1] else tensor

    if isinstance(template, Mapping) and isinstance(batch, Mapping):
        if inputs_path not in dict(tensors_in(batch)):
            raise PMHError(
                f"A batch of {list(batch)} lacks {inputs_path!r}, the inputs of a training batch. "
                "Give its tensors the names that they have in training."
            )
        return batch if template.keys() <= batch.keys() else {**map_tensors(template, filler), **batch}
    if isinstance(template, Mapping):
        return map_tensors(template, lambda path, tensor: first if path == inputs_path else filler(path, tensor))
    given = list(batch) if isinstance(batch, tuple | list) else [batch]
    return (
        batch
        if len(given) == len(template) > 1
        else [*given, *map_tensors(list(template[len(given) :]), filler)][: len(template)]
    )


def _refuse_backward(*args: Any, **kwargs: Any) -> NoReturn:
    raise PMHError(
        "This needs to run training_step on batches of its own, but the step calls manual_backward on the way, and so "
        "would update the weights. Estimate beforehand, with the functions of pmh_lightning.estimate."
    )
