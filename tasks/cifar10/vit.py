import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from timm.models import VisionTransformer

from pmh_lightning.bases import Classifier, one_cycle


class SmallViT(Classifier):
    """A vision transformer for 32-pixel images, trained from scratch with AdamW on a one-cycle schedule.

    Args:
        patch: The side of a patch, in pixels. 8 gives a quarter of the tokens, for a reduced run.
        width: The number of features of a token.
        depth: The number of transformer blocks.
        heads: The number of attention heads in each block. It must divide ``width``.
        learning_rate: The learning rate at the peak of its schedule.
        weight_decay: The weight decay of the AdamW optimiser.
    """

    def __init__(
        self,
        patch: int = 4,
        width: int = 192,
        depth: int = 6,
        heads: int = 3,
        learning_rate: float = 1e-3,
        weight_decay: float = 0.05,
    ) -> None:
        backbone = VisionTransformer(32, patch, num_classes=0, embed_dim=width, depth=depth, num_heads=heads)
        super().__init__(backbone, width, classes=10)
        self.save_hyperparameters()
        self.learning_rate, self.weight_decay = learning_rate, weight_decay

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.AdamW(self.parameters(), self.learning_rate, weight_decay=self.weight_decay)
        return one_cycle(self, optimizer)
