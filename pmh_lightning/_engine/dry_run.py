"""Runs the user's ``training_step`` off the record: only it knows how a batch becomes the encoder's input."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from pmh_lightning._batches.completion import like_training_batch
from pmh_lightning._batches.nested import cloned
from pmh_lightning._compat import AnyBatchNorm
from pmh_lightning._engine.call import Call
from pmh_lightning._engine.current_pass import own_pass
from pmh_lightning._engine.edits import Edit, edited
from pmh_lightning._engine.interceptor import Handler, Interceptor
from pmh_lightning._engine.layers.lazy import refuse_lazy_layers
from pmh_lightning._engine.layers.sharding import is_sharded, whole_parameters
from pmh_lightning._engine.loop import LightningLoop, Loop
from pmh_lightning._engine.patching import Patch, StopPass, substituted
from pmh_lightning._engine.plan import Plan
from pmh_lightning._engine.sandbox import Sandbox, attributes_kept, sandboxed, tensors_kept
from pmh_lightning._engine.state import Snapshot
from pmh_lightning._engine.step_callback import loss_of
from pmh_lightning.errors import PMHError
from pmh_lightning.randomness import forked


class DryRun:
    """Make it in a hook, when no callback has wrapped the step. ``batch`` is the training batch at hand."""

    def __init__(self, loop: Loop | Trainer, interceptor: Interceptor, batch: Any, batch_idx: int = 0) -> None:
        self.loop = loop if isinstance(loop, Loop) else LightningLoop(loop)
        self.module, self.device, self.batch = self.loop.module, self.loop.device, batch
        if not self.loop.takes_batches:
            raise PMHError(
                "This callback needs to run `training_step` on batches of its own, so the step must take a batch and "
                "not `dataloader_iter`."
            )
        self._interceptor = interceptor
        self._step, self._index = self.loop.bare_step(batch_idx)
        self._template: Any = None

    @property
    def trainer(self) -> Trainer:
        """For the clients that run under Lightning alone."""
        assert isinstance(self.loop, LightningLoop)
        return self.loop.trainer

    @property
    def has_plan(self) -> bool:
        return self._interceptor.plan is not None

    @property
    def reads_stream(self) -> bool:
        """Whether the step may read an iterator or a file, which could not be wound back."""
        return Snapshot({"": self.module}, "code").has_stream

    def rehearse(self) -> None:
        """Show the interceptor a whole step before it makes its plan, so that it knows where the loss comes from."""
        if self.has_plan:
            return
        with self._interceptor.watching(self.batch) as show:
            # Under manual optimisation there is no one loss, and FSDP's weights are not those in autograd's graph.
            if not self.loop.returns_loss or is_sharded(self.module) or self.reads_stream:
                return
            # The real step will report any fault of its own.
            with (
                suppress(Exception, StopPass),
                self.off_the_record(self.batch) as (step, arguments, _),
                self.without_updates(),
            ):
                show(loss_of(step(*arguments)))
        torch.clear_autocast_cache()

    @contextmanager
    def without_updates(self) -> Iterator[None]:
        """Inside the block, a step ends where it would update the weights, and cannot reach the loop."""

        def stop(*args: Any, **kwargs: Any) -> NoReturn:
            raise StopPass

        with ExitStack() as undo:
            for optimizer in self.loop.optimizers:
                undo.enter_context(optimizer.register_step_pre_hook(stop))
            for parameter in whole_parameters(self.module):
                undo.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
            undo.enter_context(self.loop.muted())
            yield

    def discover(self) -> Plan:
        """The plan. If there is none yet, the step is run on the batch at hand to make it."""
        if self._interceptor.plan is None:
            self.read(self.batch)
        assert self._interceptor.plan is not None
        return self._interceptor.plan

    @contextmanager
    def off_the_record(self, batch: Any) -> Iterator[tuple[Callable[..., Any], tuple[Any, ...], Sandbox]]:
        """Yields the step, its arguments, and the sandbox that undoes whatever the block does."""
        refuse_lazy_layers(self.module, "The module")
        copy = cloned(batch)
        with (
            sandboxed(self.module, self.device, copy) as sandbox,
            own_pass(),
            torch.enable_grad(),  # the interceptor knows the encoder from a teacher by its gradient
            self.loop.around_bare_step(),
        ):
            yield self._step, (copy, *self._index), sandbox

    def run(self, batch: Any, handler: Handler | None = None) -> Any:
        """What the step returns, unless ``StopPass`` ends it. ``handler`` gets its first call of the encoder."""
        return self._run(batch, lambda: self._interceptor.intercepting(handler, first_call_only=True))

    def run_edited(self, batch: Any, edits: Iterable[Edit]) -> Any:
        """What the step returns when ``edits`` act on its first call of the encoder."""
        return self._run(batch, lambda: self._interceptor.editing(edits, first_call_only=True))

    def encoder_call(self, batch: Any) -> Call | None:
        """The arguments of the step's first call of the encoder, or None if the step skips this batch."""
        found = []

        def keep(plan: Plan, call: Call) -> NoReturn:
            found.append(call)
            raise StopPass

        self.run(batch, keep)
        return found[0] if found else None

    def read(self, batch: Any, layer: str | None = None) -> tuple[Tensor, Tensor | None]:
        """The tensor that δ would be added to and, if the encoder takes a padding mask, where it has tokens."""
        if (reading := self.try_to_read(batch, layer)) is None:
            raise PMHError("`training_step` did not reach the place where δ is added. It must do so for every batch.")
        return reading

    def try_to_read(self, batch: Any, layer: str | None = None) -> tuple[Tensor, Tensor | None] | None:
        """As ``read``, but None if the step skips this batch."""
        found: list[tuple[Tensor, Tensor | None]] = []

        def handler(plan: Plan, call: Call) -> Any:
            def keep(x: Tensor) -> NoReturn:
                found.append((x.detach(), plan.tokens_in(call)))
                raise StopPass

            return edited(plan.sites, call, [Edit(keep, layer)])

        self.run(batch, handler)
        return found[0] if found else None

    def loss_by_delta(self, batch: Any, layer: str | None = None) -> Callable[[Tensor], Tensor]:
        """The step's loss as a function of δ."""

        def loss(delta: Tensor) -> Tensor:
            found = loss_of(self.run_edited(batch, [Edit(lambda x: x + delta, layer)]))
            return 0 * delta.sum() if found is None else found  # a batch that the step skips

        return loss

    def prepared(self, batch: Any) -> Any:
        """A batch from a loader, as the step would get it. What it lacks, such as labels, is a training batch's."""
        return self.loop.prepared(like_training_batch(batch, self._raw_batch()))

    @contextmanager
    def steady(self, batch: Any = None) -> Iterator[None]:
        """Without dropout, and with one batch's statistics: each batch's own would hide a domain's shift.

        By default that is the training batch at hand.
        """
        plan = self.discover()
        # The step itself stays in training mode, as it may branch on that.
        with (
            attributes_kept(self.module.modules()),
            tensors_kept(self.module),
            forked(self.device),
            Patch(self.module, "forward", self._without_dropout),
        ):
            for module in self.module.modules():
                if isinstance(module, AnyBatchNorm):
                    module.momentum = 1.0
                elif isinstance(module, nn.RNNBase):
                    module.dropout = 0.0  # cuDNN has no backward pass in eval mode
                elif module is not self.module:
                    module.training = False
            if plan.batch_norms:
                self.run(self.batch if batch is None else batch, self._keeping_statistics)
                for layer, (mean, var) in self._statistics.items():
                    layer.running_mean, layer.running_var, layer.training = mean, var, False
            yield

    def _run(self, batch: Any, interception: Callable[[], AbstractContextManager[None]]) -> Any:
        self.rehearse()
        with (
            self.off_the_record(batch) as (step, arguments, _),
            self.loop.catching_backward(_refuse_backward),
            suppress(StopPass),
            interception(),
        ):
            output = step(*arguments)
            self._interceptor.require_found(self.loop.step_name)
            return output
        return None

    def _without_dropout(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with substituted(vars(self.module), {"training": False}):
            return forward(*args, **kwargs)

    @contextmanager
    def _keeping_statistics(self, plan: Plan, call: Call) -> Iterator[Call]:
        yield call
        self._statistics = {
            layer: tuple(map(cloned, (layer.running_mean, layer.running_var))) for layer in plan.batch_norms
        }
        raise StopPass

    def _raw_batch(self) -> Any:
        if self._template is None:
            rows = self.loop.training_rows()
            with forked(self.device):
                self._template = rows.batch(torch.arange(min(2, len(rows.dataset)))) if rows else self.batch
        return self._template


def _refuse_backward(*args: Any, **kwargs: Any) -> NoReturn:
    raise PMHError(
        "This callback needs to run `training_step` on batches of its own, but the step calls `manual_backward` on "
        "the way, and so would update the weights. Estimate beforehand, with the functions of "
        "`pmh_lightning.estimate`."
    )
