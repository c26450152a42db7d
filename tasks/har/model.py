from collections import OrderedDict

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from pmh_tasks.har.files import ACTIVITIES, SENSORS
from torch import nn
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassRecall

from pmh_lightning.bases import Classifier, one_cycle
from pmh_lightning.errors import require_number


class ActivityClassifier(Classifier):
    """A classifier of three convolutions over time and a mean, trained with AdamW on a one-cycle schedule.

    Args:
        width: The number of channels in the first convolution. The others have twice as many.
        learning_rate: The learning rate at the peak of its schedule.
        weight_decay: The weight decay of the AdamW optimiser.
    """

    def __init__(self, width: int = 64, learning_rate: float = 3e-3, weight_decay: float = 0.01) -> None:
        require_number("width", width, positive=True)
        layers = OrderedDict(
            block1=_block(3 * len(SENSORS), width, kernel=7),
            block2=_block(width, 2 * width, kernel=5),
            block3=_block(2 * width, 2 * width, kernel=5),
            pool=nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Flatten()),
        )
        super().__init__(nn.Sequential(layers), 2 * width, len(ACTIVITIES))  # type: ignore[arg-type]
        self.save_hyperparameters()
        self.learning_rate, self.weight_decay = learning_rate, weight_decay

    def make_metrics(self) -> MetricCollection:
        metrics = super().make_metrics()
        metrics.add_metrics({"balanced_accuracy": MulticlassRecall(len(ACTIVITIES), average="macro")})
        return metrics

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.AdamW(self.parameters(), self.learning_rate, weight_decay=self.weight_decay)
        return one_cycle(self, optimizer)


def _block(channels: int, width: int, kernel: int) -> nn.Sequential:
    convolution = nn.Conv1d(channels, width, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm1d(width), nn.ReLU(), nn.MaxPool1d(2))
