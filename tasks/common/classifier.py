from typing import Any

from pmh_tasks.common.scored import ScoredModule
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy


class Classifier(ScoredModule):
    """A classifier of a backbone and a linear head, trained by cross-entropy and scored by ``accuracy``.

    A batch starts with the inputs and their classes. A subclass adds ``configure_optimizers``.

    Args:
        backbone: The module from a batch of inputs to features of shape ``(batch, features)``.
        features: The number of features that the backbone gives.
        classes: The number of classes.

    Example:
        >>> import torch
        >>> Classifier(nn.Linear(4, 8), features=8, classes=3)(torch.zeros(2, 4)).shape
        torch.Size([2, 3])
    """

    def __init__(self, backbone: nn.Module, features: int, classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = nn.Linear(features, classes)

    def forward(self, x: Tensor) -> Tensor:
        """Compute the logits of a batch.

        Args:
            x: The inputs, of shape ``(batch, ...)``.

        Returns:
            The logits, of shape ``(batch, classes)``.
        """
        return self.head(self.backbone(x))

    def training_step(self, batch: Any) -> Tensor:
        x, y = batch[:2]
        loss = F.cross_entropy(self(x), y)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def make_metrics(self) -> MetricCollection:
        accuracy = MulticlassAccuracy(self.head.out_features, average="micro", validate_args=False)
        return MetricCollection({"accuracy": accuracy})

    def update_metrics(self, metrics: MetricCollection, batch: Any) -> None:
        x, y = batch[:2]
        metrics.update(self(x), y)

    def predict_step(self, batch: Any) -> Tensor:
        return self(batch[0]).argmax(dim=1)
