import inspect
from typing import Any

import fsspec
from lightning.pytorch import Trainer
from torch import Tensor

from pmh_lightning._compat import log_step_values
from pmh_lightning.nuisance import Nuisance


class StepLog:
    """A callback's values at each training step, for loggers and for other callbacks."""

    def __init__(self) -> None:
        self._latest: dict[str, Tensor] = {}

    def write(self, trainer: Trainer, values: dict[str, Tensor]) -> None:
        """A value that this step lacks keeps its last one."""
        self._latest.update(values)
        log_step_values(trainer, self._latest)


def log_picture(trainer: Trainer, name: str, picture: Tensor) -> None:
    """Lightning's loggers share no method for images. One that has none gets a PNG file in its folder."""
    pixels = picture.permute(1, 2, 0).numpy()
    for logger in trainer.loggers if trainer.is_global_zero else ():
        experiment: Any = getattr(logger, "experiment", None)
        if hasattr(experiment, "add_image"):  # TensorBoard
            experiment.add_image(name, picture, trainer.global_step)
        elif hasattr(logger, "log_image"):  # Weights & Biases
            logger.log_image(name, [pixels])
        elif logger.log_dir is not None:
            from matplotlib.image import imsave  # it takes long to import

            with fsspec.open(f"{logger.log_dir}/{name.replace('/', '_')}.png", "wb") as file:
                imsave(file, pixels.copy(), format="png")


def log_hyperparameters(trainer: Trainer, prefix: str, callback: object) -> None:
    """Give the loggers each argument that the callback keeps as an attribute, as ``PREFIX/ARGUMENT``."""

    def plain(value: Any) -> Any:
        if isinstance(value, bool | int | float | str):
            return value
        has_words = (
            value is None
            or isinstance(value, Nuisance)
            or (isinstance(value, list | tuple) and all(isinstance(item, str) for item in value))
        )
        return repr(value) if has_words else type(value).__name__

    names = (name for base in type(callback).__mro__ for name in inspect.signature(base.__init__).parameters)  # type: ignore[misc]
    settings = {f"{prefix}/{name}": plain(vars(callback)[name]) for name in names if name in vars(callback)}
    for logger in trainer.loggers if trainer.enable_autolog_hparams else ():
        logger.log_hyperparams(settings)
