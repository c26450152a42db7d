"""The model's pass over a batch of the deployment, in each training step."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Generator, Tensor

from pmh_lightning._compat import AnyBatchNorm
from pmh_lightning._engine import Call, DryRun, Passes, Patch, Plan, Predictions, StopPass, edited
from pmh_lightning._probing.perturbation import perturbing
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.training.schemes import scheme_of
from pmh_lightning.training.settings import StepSettings
from pmh_lightning.training.step import can_be_cut


class DeploymentPass:
    """Half of the samples are perturbed. The step ends as soon as it has given what is wanted of it.

    Attributes:
        outputs: Those of the head, if ``predictions`` were given.
        penalty: That of the perturbed samples, if ``has_penalty``.
        statistics: By BatchNorm layer, its running mean and variance as this batch would leave them.
    """

    def __init__(
        self,
        settings: StepSettings,
        nuisance: Nuisance,
        generator: Generator,
        predictions: Predictions | None,
        *,
        has_penalty: bool,
    ) -> None:
        self._settings, self._nuisance, self._generator = settings, nuisance, generator
        self._predictions, self._has_penalty = predictions, has_penalty
        self._layers: list[AnyBatchNorm] = []
        self._has_encoded = False
        self.outputs: Tensor | None = None
        self.penalty: Tensor | None = None
        self.statistics: dict[AnyBatchNorm, Tensor] = {}

    def run(self, dry_run: DryRun, batch: Any) -> None:
        with ExitStack() as hooks:
            if self._predictions is not None:
                hooks.enter_context(self._predictions.shown_to(self._keep_outputs, dry_run))
                self._watch_batch_norms(dry_run, hooks)
            dry_run.run(batch, self._handle)

    def _watch_batch_norms(self, dry_run: DryRun, hooks: ExitStack) -> None:
        """Those of the encoder, and any others that run on the way to the head."""
        self._layers = list(dry_run.discover().batch_norms)

        def noting(layer: AnyBatchNorm) -> Callable[..., Any]:
            def note(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
                self._layers.append(layer)
                return forward(*args, **kwargs)

            return note

        for layer in set(dry_run.module.modules()).difference(self._layers):
            if isinstance(layer, AnyBatchNorm):
                hooks.enter_context(Patch(layer, "forward", noting(layer)))

    @contextmanager
    def _handle(self, plan: Plan, call: Call) -> Iterator[Call]:
        settings, samples = self._settings, call.tensors().get(plan.sample_input or "")
        count = 1 if samples is None else len(samples)
        # The batch is in a random order. A model that mixes its samples is perturbed whole, on the penalty's steps.
        rows = torch.arange(count // 2, device=self._generator.device) if count > 1 else None
        is_perturbed = settings.perturbs_users_pass and (rows is not None or self._has_penalty)
        edits = perturbing(self._nuisance, self._generator, rows) if is_perturbed else []
        if self._has_penalty:
            cut = rows if can_be_cut(plan, call, count) else None
            passes = Passes(plan, call, cut, differentiable=settings.second_pass_has_gradient)
            with passes.first(edits) as hooked:
                yield hooked
            if passes.taps and passes.revised_plan() is None:
                self.penalty = scheme_of(settings)(passes, self._nuisance, self._generator, settings).value
                if cut is None and rows is not None and not settings.second_pass_has_gradient:
                    self.penalty = self.penalty * (count / len(rows))  # the others have not moved
        else:
            with edited(plan.sites, call, edits) as hooked:
                yield hooked
        self._has_encoded = True
        self._stop_if_done()

    def _keep_outputs(self, outputs: Tensor) -> None:
        if self.outputs is None:
            self.outputs = outputs.clone()
        self._stop_if_done()

    def _stop_if_done(self) -> None:
        if self._has_encoded and (self._predictions is None or self.outputs is not None):
            for layer in self._layers:
                if layer.training and layer.running_mean is not None and layer.running_var is not None:
                    self.statistics[layer] = torch.stack([layer.running_mean, layer.running_var])
            raise StopPass
