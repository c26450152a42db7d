"""Networks that take their sizes from the DataModule when they first meet it, and from a checkpoint after that."""

from typing import Any, Self

from lightning.pytorch import Trainer
from torch import nn

from pmh_lightning._storage.stages import Stage
from pmh_lightning.bases import Classifier
from pmh_lightning.domains.data import TwoDomains
from pmh_lightning.errors import PMHError


class SizedByData(Classifier):
    """A subclass names the hyperparameters that the DataModule gives, and makes its layers in ``build``."""

    sizes: tuple[str, ...]

    def __init__(self) -> None:
        super().__init__(nn.Identity(), 1, 1)

    def build(self) -> None:
        raise NotImplementedError

    def portable(self) -> Stage:
        """A frozen copy that gives the same outputs, and can be stored without this class."""
        raise NotImplementedError

    @classmethod
    def from_saved(cls, checkpoint: dict[str, Any]) -> Self:
        given = {name: value for name, value in checkpoint["hyper_parameters"].items() if not name.startswith("_")}
        model = cls(**given | ({"pretrained": False} if "pretrained" in given else {}))
        model.load_state_dict(checkpoint["state_dict"])
        return model

    def build_if_sized(self) -> None:
        self._is_built = all(self.hparams[name] is not None for name in self._needed())
        if self._is_built:
            self.build()

    def setup(self, stage: str) -> None:
        self.size_by(self.trainer.datamodule, stage)  # type: ignore[attr-defined]

    def size_by(self, data: object, stage: str) -> None:
        if self._is_built:
            return
        if not isinstance(data, TwoDomains):
            raise PMHError(f"`model`: only tables and folders can give its sizes. Pass {' and '.join(self.sizes)}.")
        data.prepare(stage)
        self.hparams.update({name: size for name, size in data.sizes().items() if self.hparams[name] is None})
        self.build_if_sized()

    def on_train_start(self) -> None:
        """The data is checked only now, since a checkpoint that was loaded may have changed how it is encoded."""
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        sizes = data.sizes() if isinstance(data, TwoDomains) else {}
        for name in self._needed():
            if sizes.get(name, self.hparams[name]) != self.hparams[name]:
                raise PMHError(
                    f"`model.{name}`: it is {self.hparams[name]}, but the data has {sizes[name]}. Give the data that "
                    "the model was made for."
                )

    on_validation_start = on_test_start = on_train_start

    def _needed(self) -> list[str]:
        return [name for name in self.sizes if name != "classes" or self.hparams.get("quantity") is None]


def size_before_launch(trainer: Trainer, module: object, data: object) -> None:
    """Give such a network its layers now, if it will be trained in other processes.

    It otherwise makes them in ``setup``. Under ``ddp_spawn`` and ``ddp_fork`` this process is never set up, but it is
    sent the trained weights.
    """
    if trainer.strategy.launcher is not None and isinstance(module, SizedByData):
        module.size_by(data, "fit")
