import math
from typing import Any

from lightning.pytorch.utilities.types import OptimizerLRScheduler
from pmh_tasks.depth.scores import DepthErrors
from pmh_tasks.depth.views import is_measured
from pmh_tasks.vision.dense import pyramid_backbone, resized
from torch import Tensor, nn
from torchmetrics import MetricCollection

from pmh_lightning.bases import ScoredModule, adamw_on_a_cosine

_USUAL_DEPTH = 2.5  # metres


class DepthEstimator(ScoredModule):
    """A feature pyramid over a pretrained network that predicts the logarithm of each pixel's depth.

    Args:
        network: The name of one of timm's convolutional networks, or ``local-dir:FOLDER`` for a folder that holds one.
        pretrained: Whether to start from the network's ImageNet weights.
        pyramid_width: The number of channels in the feature pyramid.
        learning_rate: The learning rate at the peak of its schedule.
        weight_decay: The weight decay of the AdamW optimiser.
    """

    def __init__(
        self,
        network: str = "resnet50.a1_in1k",
        pretrained: bool = True,
        pyramid_width: int = 128,
        learning_rate: float = 3e-4,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.backbone = pyramid_backbone(network, pretrained, pyramid_width)
        self.head = nn.Conv2d(pyramid_width, 1, 1)
        nn.init.constant_(self.head.get_parameter("bias"), math.log(_USUAL_DEPTH))

    def forward(self, pixels: Tensor) -> Tensor:
        """``(images, 1, height / 4, width / 4)``."""
        return self.head(self.backbone(pixels))

    def training_step(self, batch: Any) -> Tensor:
        pixels, depth, _ = batch
        loss = scale_invariant_loss(self._log_depth(pixels, depth.shape[-2:]), depth.float())
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def make_metrics(self) -> MetricCollection:
        return MetricCollection({"errors": DepthErrors()})

    def update_metrics(self, metrics: MetricCollection, batch: Any) -> None:
        pixels, depth, rows = batch
        errors: Any = metrics["errors"]
        errors.add_images(rows, self._log_depth(pixels, depth.shape[-2:]).exp(), depth)

    def predict_step(self, batch: Any) -> Tensor:
        return self._log_depth(batch[0], batch[0].shape[-2:]).exp()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return adamw_on_a_cosine(self, self.learning_rate, self.weight_decay)

    def _log_depth(self, pixels: Tensor, size: tuple[int, ...]) -> Tensor:
        return resized(self(pixels).float(), size)[:, 0]


def scale_invariant_loss(log_predicted: Tensor, truth: Tensor) -> Tensor:
    """mean(d²) − mean(d)² / 2 for each image, where d is the error in log depth (Eigen et al., 2014)."""
    measured = is_measured(truth)
    errors = (log_predicted - truth.where(measured, 1).log()) * measured
    counts = measured.sum(dim=(1, 2)).clamp_min(1)
    return (errors.square().sum(dim=(1, 2)) / counts - (errors.sum(dim=(1, 2)) / counts).square() / 2).mean()
