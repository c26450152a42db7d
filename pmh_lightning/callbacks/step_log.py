from lightning.pytorch import Trainer
from torch import Tensor


class StepLog:
    """Per-step values for loggers and other callbacks, written the way LearningRateMonitor writes its own.

    ``LightningModule.log`` revisits every metric logged so far on each call; three calls cost a small model more than
    its whole step.
    """

    def __init__(self) -> None:
        self._latest: dict[str, Tensor] = {}

    def write(self, trainer: Trainer, values: dict[str, Tensor]) -> None:
        """A value that this step lacks keeps its last one."""
        self._latest.update(values)
        connector = trainer._logger_connector
        connector._callback_metrics.update(self._latest)
        connector._logged_metrics.update(self._latest)
        if trainer.loggers and is_logging_step(trainer):
            numbers = {name: float(value) for name, value in self._latest.items()}
            for logger in trainer.loggers:
                logger.log_metrics(numbers, step=trainer.fit_loop.epoch_loop._batches_that_stepped)


def is_logging_step(trainer: Trainer) -> bool:
    """Whether Lightning writes its logs after this batch, and so waits for the device anyway."""
    return trainer._logger_connector.should_update_logs and not trainer.fit_loop._should_accumulate()
