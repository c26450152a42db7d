from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics.classification import MulticlassAccuracy


class Classifier(LightningModule):
    """A backbone and a linear head under cross-entropy. It logs ``val/accuracy`` and ``test/accuracy``."""

    def __init__(self, backbone: nn.Module, features: int, classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = nn.Linear(features, classes)
        self.val_accuracy = MulticlassAccuracy(classes, average="micro", validate_args=False)
        self.test_accuracy = self.val_accuracy.clone()

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.backbone(x))

    def training_step(self, batch: Any) -> Tensor:
        x, y = batch
        loss = F.cross_entropy(self(x), y)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Any) -> None:
        x, y = batch
        self.val_accuracy.update(self(x), y)
        self.log("val/accuracy", self.val_accuracy, prog_bar=True)

    def test_step(self, batch: Any) -> None:
        x, y = batch
        self.test_accuracy.update(self(x), y)
        self.log("test/accuracy", self.test_accuracy)

    def predict_step(self, batch: Any) -> Tensor:
        return self(batch[0]).argmax(dim=1)
