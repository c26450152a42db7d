"""Passes that are ours from the start, for measuring an encoder beside the user's step."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from pmh_lightning._engine.call import Call
from pmh_lightning._engine.current_pass import own_pass
from pmh_lightning._engine.edits import Edit
from pmh_lightning._engine.passes import Passes
from pmh_lightning._engine.plan import Plan, Tap
from pmh_lightning._engine.sandbox import sandboxed


def side_pass(
    plan: Plan, call: Call, edits: Iterable[Edit] = (), *, differentiable: bool = False
) -> tuple[Passes, list[Tensor]]:
    """A first pass that is ours and not the user's, and its features. Further ones can follow it."""
    with (
        sandboxed(plan.model, call.device(), call.arguments()),
        own_pass(),
        torch.set_grad_enabled(plan.needs_autograd),
    ):
        passes = Passes(plan, call.copy(), differentiable=differentiable)
        with passes.first(edits) as hooked:
            hooked.run()
        return passes, [layer.detach() for layer in passes.first_features()]


def as_function(plan: Plan, call: Call, tap: Tap, most_rows: int) -> tuple[Callable[[Tensor], Tensor], Tensor, int]:
    """The layer as a function of the tensor that δ is added to, that tensor, and the number of feature vectors.

    If feature vectors do not match that tensor's samples, as with graphs, the function treats the batch as one sample.
    """
    if plan.row_inputs:
        first = call.tensors()[plan.row_inputs[0]]
        call = call.cut(plan.row_inputs, torch.arange(min(len(first), most_rows), device=first.device))
    found = []

    def keep(x: Tensor) -> Tensor:
        found.append(x.detach().clone())
        return x

    passes, (features,) = side_pass(plan.reading(tap), call, [Edit(keep)], differentiable=True)
    rows = len(features)
    if rows == len(found[0]):
        return lambda z: passes.second([Edit(lambda x: z)])[0], found[0], rows
    return lambda z: passes.second([Edit(lambda x: z[0])])[0][None], found[0][None], rows
