import torch
from torch import nn

from pmh_lightning.bases import Classifier
from pmh_lightning.errors import require_number


class DigitsMLP(Classifier):
    """A classifier of digits with two hidden layers, trained with Adam.

    Args:
        width: The number of units in each hidden layer.
        learning_rate: The learning rate of the Adam optimiser.
        side: The side of an image, in pixels.
    """

    def __init__(self, width: int = 128, learning_rate: float = 3e-3, side: int = 8) -> None:
        require_number("width", width, positive=True)
        require_number("side", side, positive=True)
        backbone = nn.Sequential(nn.Flatten(), nn.Linear(side**2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        super().__init__(backbone, width, classes=10)
        self.save_hyperparameters()
        self.learning_rate = learning_rate

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.learning_rate)
