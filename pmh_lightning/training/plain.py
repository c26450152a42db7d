from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils.data import DataLoader

from pmh_lightning._engine import PlainLoop, loss_of
from pmh_lightning.errors import PMHError, require_count
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.training.run import Training
from pmh_lightning.training.settings import Arguments

Output = TypeVar("Output")

_BATCHES_BETWEEN_REVIEWS = 50


class PMH:
    """PMH for a training loop of your own, in plain PyTorch or with Fabric.

    It runs your forward pass as ``PMHCallback`` runs a ``training_step``, and gives back your loss with the penalty in
    it. Dropout, BatchNorm, padding and token ids need no care. Make one in each process.

    Args:
        model: The module that holds the encoder and the head. Pass it as your loop calls it, so inside the wrappers of
            DDP or Fabric if it has any. Put separate parts into an ``nn.ModuleDict``.
        nuisance: The distribution of δ, or a ``SecondView`` of the training samples. By default it is ``Generic()``,
            a broad mixture of changes for images and a noise that is scaled to the data for anything else.
        steps: The number of optimiser steps that training will take, which the schedule is a share of. If that is not
            known, pass None, and the ramp then takes 2,000 steps.
        accumulate: The number of batches that make one optimiser step.
        loader: The training DataLoader. It is needed only where training samples are drawn, as for an ``Estimated``.
        settings: Any other arguments of ``PMHCallback``, such as ``layers`` or ``arm``.

    Raises:
        PMHError: If an argument is unknown, is out of range or conflicts with another. A model on which the penalty
            would be wrong is refused at the first batch.

    Example:
        >>> import torch
        >>> from pmh_lightning.nuisance import Isotropic
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 2))
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> batches = [(torch.randn(16, 4), torch.randint(2, (16,))) for _ in range(8)]
        >>> def compute_loss(batch):
        ...     return nn.functional.cross_entropy(model(batch[0]), batch[1])
        >>> pmh = PMH(model, Isotropic(0.1), steps=len(batches))
        >>> for batch in batches:
        ...     optimizer.zero_grad()
        ...     pmh.loss(compute_loss, batch).backward()
        ...     optimizer.step()
        >>> bool(pmh.metrics["pmh/penalty"] > 0)
        True
    """

    def __init__(
        self,
        model: nn.Module,
        nuisance: Nuisance | None = None,
        *,
        steps: int | None,
        accumulate: int = 1,
        loader: DataLoader[Any] | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
            raise PMHError(f"`model`: got a {type(model).__name__}, but it must be a module that has parameters.")
        require_count("accumulate", accumulate)
        if steps is not None:
            require_count("steps", steps)
        self._loop = PlainLoop(model, steps, lambda batches: batches // accumulate, loader)
        self._training = Training(Arguments.of(nuisance, settings))
        self._training.check_loop(self._loop)
        self._training.attach(self._loop)
        self._last_batch = None if steps is None else steps * accumulate
        self._has_started = False
        self._metrics: dict[str, Tensor] = {}

    @property
    def metrics(self) -> dict[str, Tensor]:
        """The latest ``pmh/penalty``, ``pmh/weight`` and ``pmh/share``, as tensors that you can hand to a logger."""
        return dict(self._metrics)

    @property
    def estimate(self) -> Nuisance | None:
        """The nuisance with each ``Estimated`` replaced by its latest estimate, or None before there is one."""
        return self._training.estimate

    def loss(self, compute_loss: Callable[[Any], Output], batch: Any, *, epoch: int = 0) -> Output:
        """Run the forward pass on one training batch, and add the penalty to its loss.

        Call it once for each batch, inside ``torch.autocast`` if you use that, and before you scale the loss.

        Args:
            compute_loss: A function from a batch to its loss, or to a dict that holds it under ``"loss"``. It is also
                tried a few times at the start, so it must not call ``backward`` or step an optimiser.
            batch: The batch that ``compute_loss`` is given.
            epoch: The number of epochs that have gone before. It times an estimate's ``refresh``, and keeps unshuffled
                data from having the same batches penalised in every epoch.

        Returns:
            What ``compute_loss`` returned, with the penalty added to the loss.

        Raises:
            PMHError: If ``compute_loss`` returns no loss, or if the penalty would be wrong on this model.
        """
        training = self._training
        self._loop.step, self._loop.current_epoch = compute_loss, epoch
        if not self._has_started:
            training.start()
            self._has_started = True
        wrapper = training.begin_batch(batch)
        output = compute_loss(batch) if wrapper is None else wrapper(compute_loss, batch)
        if loss_of(output) is None:
            raise PMHError(
                f"`compute_loss` returned a {type(output).__name__}, so the penalty has no loss to join. Return the "
                "loss as a tensor, or a dict that holds it under 'loss'."
            )
        training.end_batch(output, may_wait=training.batches % _BATCHES_BETWEEN_REVIEWS == 0)
        self._metrics.update({f"pmh/{name}": value for name, value in training.logged_values().items()})
        if training.batches == self._last_batch:
            training.health.review_at_end()
        return output

    def state_dict(self) -> dict[str, Any]:
        """Collect what a resumed training needs: the place in the schedule, the seed and any estimates.

        Returns:
            Tensors and plain values, which ``torch.load`` reads with ``weights_only=True``.
        """
        return self._training.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from a checkpoint. Call this before the first batch.

        Args:
            state_dict: What the method ``state_dict`` returned.
        """
        self._training.load_state_dict(state_dict)
        self._has_started = False
