"""The network that a study trains on two tables."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import MeanSquaredError, MetricCollection

from pmh_lightning._storage.stages import Affine, Chain, ReLU, Rescale, Stage
from pmh_lightning.domains.network import SizedByData


class TableMLP(SizedByData):
    """A network with two hidden layers for your own table, trained with AdamW.

    Classes are scored by ``accuracy``, and a quantity by ``rmse``.

    Args:
        width: The number of units in each hidden layer.
        learning_rate: The learning rate of the AdamW optimiser.
        weight_decay: The weight decay of the AdamW optimiser.
        features: The number of inputs that a row is encoded as. By default it is taken from the data.
        classes: The names of the classes, in the order of the outputs. By default they are taken from the data.
        quantity: The mean and the standard deviation of a label that is a quantity. By default they are taken from the
            data.
    """

    sizes = ("features", "classes")

    def __init__(
        self,
        width: int = 128,
        learning_rate: float = 1e-3,
        weight_decay: float = 0.01,
        features: int | None = None,
        classes: list[str] | None = None,
        quantity: list[float] | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.build_if_sized()

    def build(self) -> None:
        features, width = self.hparams["features"], self.hparams["width"]
        self.backbone = nn.Sequential(nn.Linear(features, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.head = nn.Linear(width, 1 if self.hparams["quantity"] else len(self.hparams["classes"]))

    def forward(self, x: Tensor) -> Tensor:
        """Logits, or the quantity in its own units, of shape ``(batch, 1)``."""
        outputs, quantity = super().forward(x), self.hparams["quantity"]
        if quantity is None:
            return outputs
        return quantity[0] + quantity[1] * outputs.to(torch.promote_types(outputs.dtype, torch.float32))

    def training_step(self, batch: Any) -> Tensor:
        quantity = self.hparams["quantity"]
        if quantity is None:
            return super().training_step(batch)
        loss = F.mse_loss(self(batch[0])[:, 0], batch[1]) / quantity[1] ** 2
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def make_metrics(self) -> MetricCollection:
        if self.hparams["quantity"] is None:
            return super().make_metrics()
        return MetricCollection({"rmse": MeanSquaredError(squared=False)})

    def update_metrics(self, metrics: MetricCollection, batch: Any) -> None:
        outputs = self(batch[0])
        metrics.update(outputs if self.hparams["quantity"] is None else outputs[:, 0], batch[1])

    def predict_step(self, batch: Any) -> Tensor:
        return super().predict_step(batch) if self.hparams["quantity"] is None else self(batch[0])[:, 0]

    def portable(self) -> Stage:
        layers = [*self.backbone.children(), self.head]
        stages: list[Stage] = [
            Affine(layer.weight, layer.bias) if isinstance(layer, nn.Linear) else ReLU() for layer in layers
        ]
        quantity = self.hparams["quantity"]
        if quantity is not None:
            stages.append(Rescale(torch.tensor(quantity[1]), torch.tensor(quantity[0])))
        return Chain(*stages)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        rate, decay = self.hparams["learning_rate"], self.hparams["weight_decay"]
        return torch.optim.AdamW(self.parameters(), rate, weight_decay=decay)
