"""The penalty on rows that have no labels, which the task loss never sees."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Generator, Tensor

from pmh_lightning._batches.nested import tensors_in
from pmh_lightning._batches.reading import Rows
from pmh_lightning._core.randomness import derive_seed, generator_for
from pmh_lightning.callbacks import tangents
from pmh_lightning.callbacks.call import Call
from pmh_lightning.callbacks.draws import Draws
from pmh_lightning.callbacks.injection import perturbing
from pmh_lightning.callbacks.passes import Passes
from pmh_lightning.callbacks.plan import Plan
from pmh_lightning.callbacks.rehearsal import Enough, Rehearsal
from pmh_lightning.callbacks.settings import Settings
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import Nuisance


class UnlabelledRows:
    """Made when training starts."""

    def __init__(self, trainer: Trainer, given: Rows, settings: Settings) -> None:
        if not trainer.lightning_module.automatic_optimization:
            raise PMHError(
                "unlabelled: the penalty on these rows joins the loss that training_step returns, and under manual "
                "optimisation there is none. Use automatic optimisation, or leave unlabelled out."
            )
        self._draws, self._settings = Draws(trainer, "unlabelled", given, own_size=True), settings

    def penalty(self, rehearsal: Rehearsal, nuisance: Nuisance, seed: int) -> Tensor:
        device, batch = rehearsal.module.device, self._draws.batch(rehearsal, derive_seed(seed, "rows"))
        try:
            found = _penalty(rehearsal, batch, self._settings, nuisance, generator_for(device, seed, "unlabelled"))
        except RuntimeError as error:
            ours, theirs = _kind(batch), _kind(rehearsal.batch)
            if ours == theirs or isinstance(error, torch.OutOfMemoryError):
                raise
            raise PMHError(
                f"unlabelled: the model failed on rows of {ours}, where training's have {theirs} ({error}). "
                "Prepare them as the training rows are."
            ) from error
        if not found.isfinite() and not all(x.isfinite().all() for _, x in tensors_in(batch)):
            raise PMHError("unlabelled: a row holds NaN or infinity. Drop such rows, or fill their gaps.")
        return found


def _kind(batch: Any) -> str:
    return next((f"shape {tuple(x.shape[1:])} and {x.dtype}" for _, x in tensors_in(batch)), "no tensors")


def _penalty(rehearsal: Rehearsal, batch: Any, settings: Settings, nuisance: Nuisance, generator: Generator) -> Tensor:
    """Every row of ``batch`` is perturbed, and the module's step ends as its encoder returns."""
    found: list[Tensor] = []

    @contextmanager
    def handle(plan: Plan, call: Call) -> Iterator[Call]:
        passes = Passes(plan, call, None, differentiable=settings.second_pass_has_gradient)
        edit = perturbing(nuisance, generator)
        with passes.first(None if settings.second_pass_has_gradient else edit) as hooked:
            yield hooked
        first = passes.first_features()
        if settings.takes_derivatives:
            found.append(tangents.derivative_penalty(passes, nuisance, generator, settings))
        elif settings.second_pass_has_gradient:
            found.append(settings.drift(first, passes.repeat(edit, is_last=True)))
        else:
            found.append(settings.drift(passes.repeat(is_last=True), first))
        raise Enough

    rehearsal.run(batch, handle)
    if not found:
        raise PMHError("unlabelled: training_step did not call the encoder on these rows. It must, for every batch.")
    return found[0]
