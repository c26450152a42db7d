from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Generator, Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pmh_lightning._engine import DryRun, Edit, Offset, Predictions, without_fused_recurrence
from pmh_lightning.callbacks.baselines.base import Step, TrainingBaseline
from pmh_lightning.errors import PMHError, as_count, require_number


class JacobianRegularization(TrainingBaseline):
    """A callback that penalises the predictions' sensitivity to every input direction (Hoffman et al., 2019).

    It adds ``weight · ‖J‖²_F`` to the loss, where J is the Jacobian of the predictions with respect to the input. The
    norm is estimated from random projections.

    Args:
        weight: The factor that the penalty is multiplied by before it joins the loss.
        projections: The number of random projections for each sample. Each costs a backward pass with its own graph.
        output: The dotted name of the submodule that gives the predictions. By default it is the last one with a weight
            matrix.
        encoder: The dotted name of the submodule or method that makes the features. By default it is the first
            submodule with parameters that ``training_step`` calls.
        inject: The place where the input is changed: the name of a submodule, for its output, or ``"input:NAME"`` for
            one of the encoder's inputs. By default it is the input of measurements, or the embedding of token ids.

    Raises:
        PMHError: If an argument is out of range.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> trainer = Trainer(callbacks=[JacobianRegularization(weight=0.01)])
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
        self.weight, self.projections, self.output = weight, as_count("projections", projections), output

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
                    "`output`: the predictions do not depend on the encoder's first input. Pass a submodule whose "
                    "output does as `output`."
                )
            total = total + slopes[0].to(total.dtype).square().sum()
        return total / (self.projections * len(predictions))
