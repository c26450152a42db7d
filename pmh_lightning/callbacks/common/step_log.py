from lightning.pytorch import Trainer
from torch import Tensor

from pmh_lightning._compat import log_step_values


class StepLog:
    """A callback's values at each training step, for loggers and for other callbacks."""

    def __init__(self) -> None:
        self._latest: dict[str, Tensor] = {}

    def write(self, trainer: Trainer, values: dict[str, Tensor]) -> None:
        """A value that this step lacks keeps its last one."""
        self._latest.update(values)
        log_step_values(trainer, self._latest)
