"""Classifiers that take their sizes from the DataModule when they first meet it, and from a checkpoint after that."""

from typing import Any

import torch
from pmh_tasks.common.classifier import Classifier
from torch import nn

from pmh_lightning.errors import PMHError


class SizedByData(Classifier):
    """A subclass names the hyperparameters that the DataModule has too, and makes its layers in ``build``."""

    sizes: tuple[str, ...]

    def __init__(self) -> None:
        super().__init__(nn.Identity(), 1, 1)

    def build(self) -> None:
        raise NotImplementedError

    def build_if_sized(self) -> None:
        self._is_built = all(self.hparams[name] is not None for name in self.sizes)
        if self._is_built:
            self.build()

    def setup(self, stage: str) -> None:
        data: Any = self.trainer.datamodule  # type: ignore[attr-defined]
        for name in self.sizes:
            own, found = self.hparams[name], getattr(data, name, self.hparams[name])
            if found is None or own not in (None, found):
                raise PMHError(f"model.{name}: it is {own}, and the data's is {found}. Give the data it was made for.")
            self.hparams[name] = found
        if not self._is_built:
            self.build_if_sized()


class TableMLP(SizedByData):
    """Two hidden layers, trained with AdamW.

    Args:
        width: Units in each hidden layer.
        learning_rate: AdamW's.
        weight_decay: AdamW's.
        features: Numbers in a row. By default, the data's.
        classes: Their names, in the order of the outputs. By default, the data's.
    """

    sizes = ("features", "classes")

    def __init__(
        self,
        width: int = 128,
        learning_rate: float = 1e-3,
        weight_decay: float = 0.01,
        features: int | None = None,
        classes: list[str] | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.build_if_sized()

    def build(self) -> None:
        features, width = self.hparams["features"], self.hparams["width"]
        self.backbone = nn.Sequential(nn.Linear(features, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.head = nn.Linear(width, len(self.hparams["classes"]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        rate, decay = self.hparams["learning_rate"], self.hparams["weight_decay"]
        return torch.optim.AdamW(self.parameters(), rate, weight_decay=decay)
