"""The general check: with δ = 0, a client's step must give the loss, gradients and state that the plain step gives.

No list of the things that a model may do is ever whole, so both steps are tried off the record, and compared.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from pmh_lightning._engine.dry_run import DryRun
from pmh_lightning._engine.layers.sharding import is_sharded
from pmh_lightning._engine.patching import StopPass
from pmh_lightning._engine.sandbox import Sandbox
from pmh_lightning._engine.state import Snapshot
from pmh_lightning._engine.step_callback import loss_of
from pmh_lightning._engine.tolerance import are_close, last_bits_shaken, rounding_slack
from pmh_lightning.errors import PMHError

#: Is given ``training_step`` and its arguments, and runs it.
StepWrapper = Callable[..., Any]

_LOSS, _GRADIENT = "the loss", "the gradient of "
_MOST_NAMED, _MOST_ENTRIES = 3, 4096
_ADVICE = (
    "Most often the model keeps something where it cannot be put back after a second pass, such as in an array or in "
    "another library. Keep it in a tensor or an attribute, or pass a part without such effects as `encoder`."
)


def require_same_step(dry_run: DryRun, wrapper: StepWrapper) -> str | None:
    """Raise unless the step is the same inside ``wrapper``. Returns the reason if that could not be tried."""
    if dry_run.reads_stream:
        return "the module holds an iterator or an open file, which a trial step could use up"
    dry_run.rehearse()
    try:
        plain = _record(dry_run, _plainly)
    except (
        Exception
    ) as error:  # it needs more than a dry run can give, or it has a fault that the real step will report
        return f"the step fails when it is only tried ({type(error).__name__}: {error})"
    try:
        ours = _record(dry_run, wrapper)
    except (PMHError, Warning, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if not dry_run.has_plan:  # the client refused the plan, or its nuisance failed on the first batch
            raise
        raise PMHError(
            "Even with δ = 0, `training_step` fails under the callback, and it does not fail without it "
            f"({type(error).__name__}: {error}). {_ADVICE}"
        ) from error
    if not _differences(plain, ours):
        return None
    # What two plain steps disagree on, such as a time, is no fault of the callback.
    unsteady = _differences(plain, _record(dry_run, _plainly))
    if _LOSS in unsteady:
        return "two plain steps on one batch give different losses"
    with last_bits_shaken(dry_run.module):
        shaken = _record(dry_run, _plainly)
    differing = [name for name in _differences(plain, ours, shaken) if name not in unsteady]
    if differing:
        more = f" and {len(differing) - _MOST_NAMED} more" if len(differing) > _MOST_NAMED else ""
        raise PMHError(
            "Even with δ = 0, a training step under the callback differs from a plain one, in "
            f"{', '.join(differing[:_MOST_NAMED])}{more}. {_ADVICE}"
        )
    return None


def _plainly(step: Callable[..., Any], *arguments: Any) -> Any:
    return step(*arguments)


def _record(dry_run: DryRun, wrapper: StepWrapper) -> dict[str, Tensor]:
    """What one step gives, by name. Under manual optimisation, the step ends at its first update."""
    module, losses = dry_run.module, []

    def keep(backward: Any, loss: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
        losses.append(loss)
        raise StopPass

    try:
        with dry_run.off_the_record(dry_run.batch) as (step, arguments, sandbox), dry_run.without_updates():
            with suppress(StopPass), dry_run.loop.catching_backward(keep):
                losses.extend(loss for loss in [loss_of(wrapper(step, *arguments))] if loss is not None)
            of_loss = {_LOSS: losses[0].detach()} if losses else {}
            # FSDP hands its gradients to the optimiser's own weights, and in no other way.
            gradients = _gradients(module, losses[0]) if losses and not is_sharded(module) else {}
            return of_loss | _state(module, sandbox) | gradients
    finally:
        torch.clear_autocast_cache()


def _gradients(module: nn.Module, loss: Tensor) -> dict[str, Tensor]:
    """Each is cut down to its norm and some of its entries, so that the check needs no more memory than a step."""
    named = {name: p for name, p in module.named_parameters() if p.requires_grad}
    try:
        found = torch.autograd.grad(loss, list(named.values()), allow_unused=True) if loss.requires_grad else ()
    except RuntimeError as error:
        if "use_reentrant" not in str(error):  # such a checkpoint gives its gradients to backward() alone
            raise
        return {}
    return {f"{_GRADIENT}{name!r}": _digest(g) for name, g in zip(named, found, strict=False) if g is not None}


def _digest(gradient: Tensor) -> Tensor:
    flat = gradient.to_dense().flatten()
    return torch.cat([flat.norm()[None], flat[:: len(flat) // _MOST_ENTRIES + 1]]).cpu()


def _state(module: nn.Module, sandbox: Sandbox) -> dict[str, Tensor]:
    """Every number and tensor that the module can reach, and that the step has made or may have changed."""
    written = {id(slot.tensor) for slot in sandbox.written()} | set(map(id, module.buffers()))
    kept = {slot.name: slot.tensor for slot in sandbox.snapshot.slots if id(slot.tensor) not in written}
    now, numbers = Snapshot({"": module}, "code"), sandbox.snapshot.numbers()
    state = {"the random state": torch.get_rng_state()}
    for name, number in now.numbers().items():
        if number != numbers.get(name):
            state[name if name.startswith("the ") else repr(name)] = torch.tensor(float(number), dtype=torch.float64)
    for slot in now.slots:
        if kept.get(slot.name) is not slot.tensor:
            state[repr(slot.name)] = slot.tensor.detach().to("cpu", copy=True)
    return state


def _differences(
    expected: dict[str, Tensor], found: dict[str, Tensor], shaken: dict[str, Tensor] | None = None
) -> list[str]:
    """``shaken`` is the expected step under other rounding, and shows how far each value may be off."""
    # A gradient that should be zero, such as that of a bias before BatchNorm, is all rounding.
    norms = [float(x.float().norm()) for name, x in expected.items() if name.startswith(_GRADIENT)]
    slack = 1e-3 * max(norms, default=0.0)
    differing = []
    for name in expected | found:
        a, b, is_gradient = expected.get(name), found.get(name), name.startswith(_GRADIENT)
        if is_gradient:
            a, b = (0 * (found | expected)[name] if x is None else x for x in (a, b))
        rounding = rounding_slack(a, shaken[name]) if a is not None and shaken and name in shaken else 0.0
        if a is None or b is None or not are_close(a, b, rounding + (slack if is_gradient else 0.0)):
            differing.append(name)
    return differing
