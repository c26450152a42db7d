from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from pmh_lightning._batches.pooling import by_position
from pmh_lightning._engine import (
    DryRun,
    Edit,
    Interceptor,
    Observations,
    Plan,
    require_sites_outside_checkpoints,
)
from pmh_lightning._probing.estimation import Estimation
from pmh_lightning._probing.perturbation import edits_for, interceptor_for
from pmh_lightning._storage.formats import require_known_format
from pmh_lightning.callbacks.baselines.base import Baseline
from pmh_lightning.errors import PMHError
from pmh_lightning.estimate import Estimated
from pmh_lightning.nuisance import Nuisance, PerPosition, Subspace
from pmh_lightning.nuisance.base import innermost, require_nuisance
from pmh_lightning.nuisance.factor import factor, orthonormal
from pmh_lightning.randomness import derive_seed

_STATE_FORMAT = 1
_STEPS = {"train": "training_step", "test": "test_step", "predict": "predict_step"}


class Projection(Baseline):
    """A callback that removes a nuisance's directions from the encoder's input, in training and in evaluation.

    There is no penalty and no second pass. The trained model needs the projection too, so outside a Trainer, run it
    inside ``with projection.applied_to(model):``.

    Args:
        nuisance: A ``Subspace``, or a nuisance that is made of subspaces or is estimated as one.
        encoder: The dotted name of the submodule or method that makes the features. By default it is the first
            submodule with parameters that ``training_step`` calls.
        inject: The place where the input is changed: the name of a submodule, for its output, or ``"input:NAME"`` for
            one of the encoder's inputs. By default it is the input of measurements, or the embedding of token ids.

    Raises:
        PMHError: If the nuisance is not confined to a subspace.

    Example:
        >>> projection = Projection(Subspace(torch.tensor([[0.0, 1.0]]), sigma=1.0))
        >>> model = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 2))
        >>> with projection.applied_to(model):
        ...     torch.allclose(model(torch.tensor([[1.0, 0.0]])), model(torch.tensor([[1.0, 9.0]])))
        True
    """

    def __init__(self, nuisance: Nuisance, *, encoder: str | None = None, inject: str | None = None) -> None:
        super().__init__(encoder, None, inject)
        require_nuisance("nuisance", nuisance)
        if not can_be_projected_out(nuisance):
            raise PMHError(
                f"`nuisance`: {nuisance!r} is not confined to a subspace, so it cannot be projected out. Estimate "
                "one, for example with `estimate.from_augmentation`."
            )
        self.nuisance = nuisance
        self._estimation = Estimation(nuisance)
        self._edit: list[Edit] | None = None
        self._interceptors: dict[str, Interceptor] = {}
        #: The encoder that was found in training.
        self._trained: str | None = None

    @contextmanager
    def applied_to(self, model: nn.Module) -> Iterator[None]:
        """Project the input of a model's encoder for the length of a ``with`` block.

        Args:
            model: The model that was trained with this callback.

        Yields:
            Nothing. Call the model inside the block.

        Raises:
            PMHError: If the nuisance is an ``Estimated`` whose estimate has not been made or loaded.
        """
        with self._new_interceptor(model).editing(self._projections()):
            yield

    def state_dict(self) -> dict[str, Any]:
        return {"format": _STATE_FORMAT, "estimates": self._estimation.state_dict(), "encoder": self._trained}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require_known_format("Projection", state_dict, _STATE_FORMAT)
        self._estimation, self._edit = Estimation(self.nuisance), None
        self._estimation.load_state_dict(state_dict["estimates"])
        self._trained = state_dict.get("encoder")

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        # The first callback's hooks are the innermost, so the noise that any other adds is projected too.
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        callbacks.insert(0, callbacks.pop(callbacks.index(self)))
        self._interceptors = {}
        if stage == "fit" and trainer.global_step == 0:
            self._estimation, self._edit, self._trained = Estimation(self.nuisance), None, None

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._interceptors, self._edit = {}, None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._estimation.is_due(trainer.current_epoch):
            dry_run = DryRun(trainer, self._new_interceptor(pl_module), batch, batch_idx)
            self._estimation.update(dry_run, derive_seed(torch.initial_seed(), 0))
            self._edit = None
        self._start_batch(trainer, pl_module)

    def _start_batch(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        if trainer.sanity_checking and self._estimation.result is None:
            return
        name = _STEPS.get(trainer.state.stage or "", "validation_step")
        if name not in self._interceptors:
            self._interceptors[name] = self._new_interceptor(pl_module)
        self._wrap_step(trainer, name, partial(self._step, name))

    def _end_batch(self, *args: Any, **kwargs: Any) -> None:
        self._unwrap_step()

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _start_batch
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_batch
    on_train_epoch_end = _end_batch

    def _new_interceptor(self, model: nn.Module) -> Interceptor:
        encoder, _, inject = self._names
        # Evaluation may call a forward that prepares the input first, and must project where training did.
        names = encoder, None, inject
        return interceptor_for(self.nuisance, model, names, self._approve, needs_gradient=False, within=self._trained)

    def _approve(self, plan: Plan, observations: Observations) -> None:
        require_sites_outside_checkpoints(plan)

    def _step(self, name: str, step: Callable[..., Any], *args: Any) -> Any:
        with self._interceptors[name].editing(self._projections()):
            output = step(*args)
        if output is not None or name != "training_step":
            self._interceptors[name].require_found(name)
        if name == "training_step" and self._trained is None and (plan := self._interceptors[name].plan) is not None:
            self._trained = plan.encoder.name
            self._interceptors = {name: self._interceptors[name]}  # the sanity check's may have found another
        return output

    def _projections(self) -> list[Edit]:
        if (nuisance := self._estimation.result) is None:
            raise PMHError("Projection has no estimate yet. Run `fit` first, or give the checkpoint that it wrote.")
        if self._edit is None:
            self._edit = edits_for(nuisance, _Projector)
        return self._edit


def can_be_projected_out(nuisance: Nuisance) -> bool:
    return all(
        part.method != "noise" if isinstance(part, Estimated) else isinstance(part, Subspace)
        for part in innermost(nuisance)
    )


class _Projector:
    """x − (x Uᵀ) U, for an orthonormal basis U of the nuisance's range."""

    def __init__(self, nuisance: Nuisance) -> None:
        self._nuisance = nuisance
        self._basis: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if not isinstance(self._nuisance, PerPosition):
            return x - self._component(self._nuisance, x)
        positions = by_position(x, self._nuisance.dim)
        component = self._component(self._nuisance.nuisance, positions.flatten(0, 1))
        return x - self._nuisance._spread(component.view(positions.shape), x)

    def _component(self, nuisance: Nuisance, x: Tensor) -> Tensor:
        if self._basis is None or self._basis.device != x.device or self._basis.shape[1] != x[0].numel():
            with torch.inference_mode(False):  # a basis made in validation is used again in training
                directions = factor(nuisance, torch.empty(1, *x.shape[1:], device=x.device, dtype=torch.float32))
                basis = None if directions is None else orthonormal(directions).flatten(1)
            if basis is None or not 0 < len(basis) < basis.shape[1]:
                raise PMHError(
                    f"`nuisance`: {nuisance!r} spans none of the input's directions or all of them, so it cannot be "
                    "projected out. Give one of lower rank or, in a study, leave the projection arm out."
                )
            self._basis = basis
        with torch.autocast(x.device.type, enabled=False):
            rows = x.reshape(len(x), -1).to(torch.promote_types(x.dtype, torch.float32))
            return ((rows @ self._basis.T.to(rows)) @ self._basis.to(rows)).view(x.shape).to(x.dtype)
