from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Generator, Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pmh_lightning._engine import DryRun, Edit, Offset, Predictions, without_fused_recurrence
from pmh_lightning.callbacks.baselines.base import Step, TrainingBaseline
from pmh_lightning.errors import PMHError, require_number


class JacobianRegularization(TrainingBaseline):
    """Adds ``weight · ‖J‖²_F`` of the predictions, estimated from random projections (Hoffman et al., 2019).

    Args:
        weight: The penalty's.
        projections: How many are drawn for each row. Each costs a backward pass with its own graph.
        output: As for ``VAT``.
        encoder: As for ``PMHCallback``.
        inject: As for ``PMHCallback``.
    """

    _log_name = "jacobian"

    def __init__(
        self,
        weight: float = 0.01,
        *,
        projections: int = 1,
        output: str | None = None,
        encoder: str | None = None,
        inject: str | None = None,
    ) -> None:
        super().__init__(encoder, None, inject)
        require_number("weight", weight)
        require_number("projections", projections, positive=True)
        self.weight, self.projections, self.output = weight, int(projections), output

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        self._predictions = Predictions(pl_module, self.output)

    def _step(self, step: Step, dry_run: DryRun, generator: Generator) -> Any:
        offsets: list[Tensor] = []

        def tracked(x: Tensor) -> Tensor:
            offsets.append(torch.zeros_like(x, requires_grad=True))
            return offsets[0]

        with (
            self._predictions.caught(dry_run) as predictions,
            self._interceptor.editing([Edit(Offset(tracked))], first_call_only=True),
            sdpa_kernel(SDPBackend.MATH),  # the fused kernels have no second derivative
            without_fused_recurrence(dry_run.module),
        ):
            output = step()
        return self._penalised(output, lambda loss: self._squared_norm(predictions(), offsets, generator), self.weight)

    def _squared_norm(self, predictions: Tensor, offsets: list[Tensor], generator: Generator) -> Tensor:
        """With random signs v, E‖vᵀJ‖² = ‖J‖²_F."""
        total = predictions.new_zeros(())
        for _ in range(self.projections):
            signs = torch.empty_like(predictions).bernoulli_(generator=generator) * 2 - 1
            slopes = offsets and torch.autograd.grad(predictions, offsets, signs, create_graph=True, allow_unused=True)
            if not slopes or slopes[0] is None:
                raise PMHError(
                    "output: the predictions do not depend on the encoder's first input. Name those that do."
                )
            total = total + slopes[0].to(total.dtype).square().sum()
        return total / (self.projections * len(predictions))
