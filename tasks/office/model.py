import torch
from torch import nn

from pmh_lightning.bases import Classifier


class OfficeMLP(Classifier):
    """A classifier with one hidden layer over each sample's features, trained with AdamW.

    Args:
        width: The number of units in the hidden layer.
        learning_rate: The learning rate of the AdamW optimiser.
        weight_decay: The weight decay of the AdamW optimiser.
        features: The number of input features. ``OfficeData`` corrects it, and the checkpoint then holds the right
            number.
        classes: The number of classes. ``OfficeData`` corrects it, and the checkpoint then holds the right number.
    """

    def __init__(
        self,
        width: int = 256,
        learning_rate: float = 1e-3,
        weight_decay: float = 0.1,
        features: int = 800,
        classes: int = 10,
    ) -> None:
        super().__init__(nn.Sequential(nn.Linear(features, width), nn.ReLU()), width, classes)
        self.save_hyperparameters()
        self.learning_rate, self.weight_decay = learning_rate, weight_decay

    def setup(self, stage: str) -> None:
        """Only the data knows whether its folder held SURF histograms or photographs."""
        shape = self.hparams["features"], self.hparams["classes"]
        features, classes = getattr(getattr(self.trainer, "datamodule", None), "shape", shape)
        if (features, classes) != shape:
            width = self.head.in_features
            self.backbone = nn.Sequential(nn.Linear(features, width), nn.ReLU())
            self.head = nn.Linear(width, classes)
            self.hparams.update(features=features, classes=classes)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.learning_rate, weight_decay=self.weight_decay)
