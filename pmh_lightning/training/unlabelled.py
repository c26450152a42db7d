"""The penalty on samples that have no labels, which the task loss never sees."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Generator, Tensor

from pmh_lightning._batches.nested import tensors_in
from pmh_lightning._batches.reading import Rows
from pmh_lightning._engine import Call, DryRun, Loop, Passes, Plan, StopPass
from pmh_lightning._probing.perturbation import perturbing
from pmh_lightning._probing.random_batches import RandomBatches
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.randomness import derive_seed, generator_for
from pmh_lightning.training.schemes import scheme_of
from pmh_lightning.training.settings import StepSettings


class UnlabelledRows:
    """Made when training starts."""

    def __init__(self, loop: Loop, given: Rows, settings: StepSettings) -> None:
        require_returned_loss(loop)
        self._batches, self._settings = RandomBatches(loop, "unlabelled", given, own_size=True), settings

    def penalty(self, dry_run: DryRun, nuisance: Nuisance, seed: int) -> Tensor:
        device, batch = dry_run.device, self._batches.batch(dry_run, derive_seed(seed, "rows"))
        with failures_explained(dry_run, batch):
            found = _penalty(dry_run, batch, self._settings, nuisance, generator_for(device, seed, "unlabelled"))
        require_finite(found, batch)
        return found


def require_returned_loss(loop: Loop) -> None:
    if not loop.returns_loss:
        raise PMHError(
            "`unlabelled`: the penalty on these samples joins the loss that `training_step` returns, and under "
            "manual optimisation there is none. Use automatic optimisation, or leave `unlabelled` out."
        )


def require_finite(found: Tensor, batch: Any) -> None:
    """``found`` was computed from ``batch``. A model that fills gaps itself may be given them."""
    if not found.isfinite().all() and not all(x.isfinite().all() for _, x in tensors_in(batch)):
        raise PMHError("`unlabelled`: a sample holds NaN or infinity. Drop such samples, or fill their gaps.")


@contextmanager
def failures_explained(dry_run: DryRun, batch: Any) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        ours, theirs = _kind(batch), _kind(dry_run.batch)
        if ours == theirs or isinstance(error, torch.OutOfMemoryError):
            raise
        raise PMHError(
            f"`unlabelled`: the model failed on samples of {ours}, where the training samples have {theirs} "
            f"({error}). Prepare both in the same way."
        ) from error


def _kind(batch: Any) -> str:
    return next((f"shape {tuple(x.shape[1:])} and {x.dtype}" for _, x in tensors_in(batch)), "no tensors")


def _penalty(dry_run: DryRun, batch: Any, settings: StepSettings, nuisance: Nuisance, generator: Generator) -> Tensor:
    """Every sample of ``batch`` is perturbed, and the module's step ends as its encoder returns."""
    found: list[Tensor] = []

    @contextmanager
    def handle(plan: Plan, call: Call) -> Iterator[Call]:
        passes = Passes(plan, call, differentiable=settings.second_pass_has_gradient)
        with passes.first([] if settings.second_pass_has_gradient else perturbing(nuisance, generator)) as hooked:
            yield hooked
        if passes.taps:
            found.append(scheme_of(settings)(passes, nuisance, generator, settings).value)
        else:  # the encoder dropped every layer that is read
            found.append(torch.zeros((), device=call.device()))
        raise StopPass

    dry_run.run(batch, handle)
    if not found:
        raise PMHError(
            "`unlabelled`: `training_step` did not call the encoder on these samples. Make it call the encoder for "
            "every batch."
        )
    return found[0]
