"""The Jacobian of a layer with respect to the place where δ is added."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor, nn

from pmh_lightning.callbacks.call import Call
from pmh_lightning.callbacks.injection import Edit
from pmh_lightning.callbacks.passes import Passes
from pmh_lightning.callbacks.plan import Plan, Tap
from pmh_lightning.callbacks.repeats import repeating
from pmh_lightning.callbacks.sandbox import sandboxed
from pmh_lightning.metrics.functional.jacobian import EncoderFunction


def pass_aside(
    plan: Plan, call: Call, taps: list[Tap], edit: Edit | None = None, *, differentiable: bool = False
) -> tuple[Passes, list[Tensor]]:
    """A first pass that is ours and not the user's, and its features. Further ones can follow it."""
    with sandboxed(plan.model, next(iter(call.tensors().values())).device), repeating(), torch.no_grad():
        passes = Passes(replace(plan, taps=taps), call.cut((), None), None, differentiable=differentiable)
        with passes.first(edit) as hooked:
            hooked.run()
        return passes, passes.first_features()


def as_function(plan: Plan, call: Call, tap: Tap, most_rows: int) -> tuple[EncoderFunction, Tensor, int]:
    """The layer as a function of the tensor that δ is added to, that tensor, and how many rows of features there are.

    Where rows of features are not rows of that tensor, as with graphs, the function treats the batch as one row.
    """
    if plan.row_inputs:
        first = call.tensors()[plan.row_inputs[0]]
        call = call.cut(plan.row_inputs, torch.arange(min(len(first), most_rows), device=first.device))
    found = []

    def keep(x: Tensor) -> Tensor:
        found.append(x.detach().clone())
        return x

    passes, (features,) = pass_aside(plan, call, [tap], keep, differentiable=True)
    rows = len(features)
    if rows == len(found[0]):
        return lambda z: passes.repeat(lambda x: z)[0], found[0], rows
    return lambda z: passes.repeat(lambda x: z[0])[0][None], found[0][None], rows


def head_of(plan: Plan) -> Tap | None:
    """The predictions, if the encoder holds the head."""
    features = plan.taps[-1]
    return Tap(features.name, features.module, alternatives=features.alternatives) if features.reads_input else None


def without_fused_recurrence(model: nn.Module) -> AbstractContextManager[None]:
    """cuDNN's recurrent layers have no backward pass in eval mode, and no second derivative."""
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    return torch.backends.cudnn.flags(enabled=False) if is_recurrent else nullcontext()
