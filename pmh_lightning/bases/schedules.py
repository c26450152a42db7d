"""Learning-rate schedules that span the whole run, and move at every step."""

import math
from functools import partial

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR

from pmh_lightning.errors import PMHError

_CYCLE_WARMUP, _COSINE_WARMUP, _LINE_WARMUP = 0.15, 0.05, 0.06  # shares of the run


def one_cycle(module: LightningModule, optimizer: Optimizer) -> OptimizerLRScheduler:
    """Put an optimiser on Smith's one-cycle schedule.

    Args:
        module: The module that is trained, whose Trainer gives the number of steps.
        optimizer: The optimiser, whose learning rate is the peak.

    Returns:
        What ``configure_optimizers`` returns.

    Example:
        >>> class Scheduled(LightningModule):
        ...     def configure_optimizers(self):
        ...         return one_cycle(self, torch.optim.SGD(self.parameters(), 0.1))
    """
    return _at_every_step(OneCycleLR(optimizer, optimizer.defaults["lr"], _steps(module), pct_start=_CYCLE_WARMUP))


def adamw_on_a_cosine(module: LightningModule, learning_rate: float, weight_decay: float) -> OptimizerLRScheduler:
    """Make AdamW with a short warm-up, and then a cosine down to zero.

    Args:
        module: The module that is trained, whose Trainer gives the number of steps.
        learning_rate: The learning rate at the peak.
        weight_decay: The weight decay of the optimiser.

    Returns:
        What ``configure_optimizers`` returns.

    Example:
        >>> class Scheduled(LightningModule):
        ...     def configure_optimizers(self):
        ...         return adamw_on_a_cosine(self, 1e-3, 0.01)
    """
    # The cosine of transformers gives the first step no learning rate, and torch's chain of two schedules cannot load
    # the checkpoints that users have stored.
    optimizer = _adamw(module, learning_rate, weight_decay)
    return _at_every_step(LambdaLR(optimizer, partial(_cosine, _steps(module))))


def adamw_on_a_line(module: LightningModule, learning_rate: float, weight_decay: float) -> OptimizerLRScheduler:
    """Make AdamW with a short warm-up, and then a linear fall to zero. It needs transformers.

    Args:
        module: The module that is trained, whose Trainer gives the number of steps.
        learning_rate: The learning rate at the peak.
        weight_decay: The weight decay of the optimiser.

    Returns:
        What ``configure_optimizers`` returns.

    Example:
        >>> class Scheduled(LightningModule):
        ...     def configure_optimizers(self):
        ...         return adamw_on_a_line(self, 1e-3, 0.01)
    """
    from transformers import get_linear_schedule_with_warmup  # the core of the package does without it

    optimizer = _adamw(module, learning_rate, weight_decay)
    steps = _steps(module)
    return _at_every_step(get_linear_schedule_with_warmup(optimizer, int(_LINE_WARMUP * steps), steps))


def _cosine(steps: int, step: int) -> float:
    return min(1, (step + 1) / (_COSINE_WARMUP * steps)) * (1 + math.cos(math.pi * step / steps)) / 2


def _steps(module: LightningModule) -> int:
    steps = module.trainer.estimated_stepping_batches
    if not 0 <= steps < math.inf:
        raise PMHError("`trainer`: the learning rate's schedule needs an end. Set `max_epochs` or `max_steps`.")
    return max(1, int(steps))


def _adamw(module: LightningModule, learning_rate: float, weight_decay: float) -> Optimizer:
    """Fused, except under mixed precision with clipping, which Lightning refuses for a fused optimiser."""
    fused = "mixed" not in module.trainer.precision or not module.trainer.gradient_clip_val
    trained = (parameter for parameter in module.parameters() if parameter.requires_grad)
    return torch.optim.AdamW(trained, learning_rate, weight_decay=weight_decay, fused=fused or None)


def _at_every_step(schedule: LRScheduler) -> OptimizerLRScheduler:
    return {"optimizer": schedule.optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
