from typing import Any

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from pmh_tasks.segmentation.scenes import CLASSES, VOID
from pmh_tasks.segmentation.scores import Overlaps
from pmh_tasks.vision.dense import pyramid_backbone, resized
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import MetricCollection

from pmh_lightning.bases import ScoredModule, adamw_on_a_cosine
from pmh_lightning.errors import require_choice


class Segmenter(ScoredModule):
    """A feature pyramid over a pretrained network that gives each pixel a class.

    Args:
        network: The name of one of timm's convolutional networks, or ``local-dir:FOLDER`` for a folder that holds one.
        pretrained: Whether to start from the network's ImageNet weights.
        pyramid_width: The number of channels in the feature pyramid.
        rare_classes: The classes that the score ``rare_miou`` is the mean over.
        learning_rate: The learning rate at the peak of its schedule.
        weight_decay: The weight decay of the AdamW optimiser.
        classes: The names of the classes. By default they are Cityscapes' 19.
    """

    def __init__(
        self,
        network: str = "resnet50.a1_in1k",
        pretrained: bool = True,
        pyramid_width: int = 128,
        rare_classes: tuple[str, ...] = ("rider", "bus", "train", "motorcycle", "bicycle"),
        learning_rate: float = 2e-4,
        weight_decay: float = 0.01,
        classes: tuple[str, ...] = CLASSES,
    ) -> None:
        super().__init__()
        for name in rare_classes:
            require_choice("rare_classes", name, classes)
        self.save_hyperparameters()
        self.rare_classes, self.learning_rate, self.weight_decay = rare_classes, learning_rate, weight_decay
        self.classes = classes
        self.backbone = pyramid_backbone(network, pretrained, pyramid_width)
        self.head = nn.Conv2d(pyramid_width, len(classes), 1)

    def forward(self, pixels: Tensor) -> Tensor:
        """Logits, at a quarter of the resolution."""
        return self.head(self.backbone(pixels))

    def training_step(self, batch: Any) -> Tensor:
        pixels, classes, _ = batch
        losses = F.cross_entropy(
            resized(self(pixels), classes.shape[-2:]), classes.long(), ignore_index=VOID, reduction="none"
        )
        loss = losses.float().sum() / (classes != VOID).sum().clamp_min(1)  # torch's own mean is NaN if all is void
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def make_metrics(self) -> MetricCollection:
        return MetricCollection({"overlaps": Overlaps(self.rare_classes, self.classes)})

    def update_metrics(self, metrics: MetricCollection, batch: Any) -> None:
        """An image at a time: at Cityscapes' resolution, the logits of one are 160 MB."""
        pixels, classes, rows = batch
        overlaps: Any = metrics["overlaps"]
        for logits, truth, row in zip(self(pixels), classes, rows, strict=True):
            overlaps.add_image(row, _classes(logits, truth.shape), truth)

    def predict_step(self, batch: Any) -> Tensor:
        return torch.stack([_classes(logits, batch[0].shape[-2:]).to(torch.uint8) for logits in self(batch[0])])

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return adamw_on_a_cosine(self, self.learning_rate, self.weight_decay)


def _classes(logits: Tensor, size: tuple[int, ...]) -> Tensor:
    return resized(logits[None], size)[0].max(dim=0).indices
