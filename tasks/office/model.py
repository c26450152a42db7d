import torch
from pmh_tasks.classifier import Classifier
from torch import nn


class OfficeMLP(Classifier):
    """One hidden layer over the 800 visual words, trained with AdamW.

    Args:
        width: Units in the hidden layer.
        learning_rate: AdamW's.
        weight_decay: AdamW's.
    """

    def __init__(self, width: int = 256, learning_rate: float = 1e-3, weight_decay: float = 0.1) -> None:
        super().__init__(nn.Sequential(nn.Linear(800, width), nn.ReLU()), width, classes=10)
        self.save_hyperparameters()
        self.learning_rate, self.weight_decay = learning_rate, weight_decay

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.learning_rate, weight_decay=self.weight_decay)
