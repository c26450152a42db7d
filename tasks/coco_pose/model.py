from typing import Any

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from pmh_tasks.coco_pose import heatmaps
from pmh_tasks.coco_pose.crops import PersonCrops
from pmh_tasks.coco_pose.files import KEYPOINTS
from pmh_tasks.coco_pose.scores import PoseScores
from timm.models.hrnet import HighResolutionNet
from timm.models.resnet import ResNet
from torch import Tensor, nn
from torchmetrics import MetricCollection

from pmh_lightning.bases import ScoredModule, adamw_on_a_cosine
from pmh_lightning.domains.images.backbones import on_pixels, timm_network
from pmh_lightning.errors import PMHError, require_number


class PoseEstimator(ScoredModule):
    """A network that gives a heatmap for each keypoint, from HRNet's finest branch or a ResNet's last stage.

    Args:
        network: The name of one of timm's HRNets or ResNets, or ``local-dir:FOLDER`` for a folder that holds one.
            ``resnet18.a1_in1k`` is a light choice.
        pretrained: Whether to start from the network's ImageNet weights.
        upsampling_width: The number of channels in the transposed convolutions that follow a ResNet.
        learning_rate: The learning rate at the peak of its schedule.
        weight_decay: The weight decay of the AdamW optimiser.
    """

    def __init__(
        self,
        network: str = "hrnet_w32.ms_in1k",
        pretrained: bool = True,
        upsampling_width: int = 256,
        learning_rate: float = 1e-3,
        weight_decay: float = 1e-4,
    ) -> None:
        super().__init__()
        require_number("upsampling_width", upsampling_width, positive=True)
        self.save_hyperparameters()
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        encoder = timm_network(network, pretrained, num_classes=0)
        if isinstance(encoder, HighResolutionNet):
            self.backbone, channels = _finest_branch(encoder)
        elif isinstance(encoder, ResNet):
            self.backbone, channels = _upsampled(encoder, upsampling_width), upsampling_width
        else:
            raise PMHError(f"`model.network`: {network!r} is neither an HRNet nor a ResNet. Try hrnet_w32 or resnet18.")
        self.head = nn.Conv2d(channels, KEYPOINTS, 1)
        nn.init.normal_(self.head.weight, std=0.001)  # the targets are almost all zero
        nn.init.zeros_(self.head.get_parameter("bias"))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.backbone(pixels))

    def training_step(self, batch: Any) -> Tensor:
        pixels, keypoints, _ = batch
        predicted = self(pixels).float()
        errors = (predicted - heatmaps.draw(keypoints[..., :2], *predicted.shape[-2:])).square().mean(dim=(-2, -1))
        loss = (errors * keypoints[..., 2]).mean()
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def make_metrics(self) -> MetricCollection:
        return MetricCollection({"pose": PoseScores(self._crops().people)})

    def update_metrics(self, metrics: MetricCollection, batch: Any) -> None:
        metrics["pose"].update(batch[-1], self._keypoints(batch))

    def predict_step(self, batch: Any) -> dict[str, Tensor]:
        image_ids = self._crops().people.image_ids[batch[-1].cpu().numpy()]
        return {"image_id": torch.from_numpy(image_ids), "keypoints": self._keypoints(batch)}

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return adamw_on_a_cosine(self, self.learning_rate, self.weight_decay)

    def _keypoints(self, batch: Any) -> Tensor:
        pixels, _, rows = batch
        return self._crops().in_image(rows, heatmaps.locate(self(pixels)))

    def _crops(self) -> PersonCrops:
        """COCO's score needs every annotation of an image, crowds included, which no batch holds."""
        data = getattr(self.trainer, "datamodule", None)
        crops = getattr(data, "test_set" if self.trainer.testing or self.trainer.predicting else "val_set", None)
        if not isinstance(crops, PersonCrops):
            raise PMHError("PoseEstimator is scored against the annotations of CocoPoseData. Pass one as `datamodule`.")
        return crops


class _First(nn.Module):
    def forward(self, branches: list[Tensor]) -> Tensor:
        return branches[0]


def _finest_branch(hrnet: Any) -> tuple[nn.Module, int]:
    """Without the layers that feed only the classifier: DDP refuses parameters that get no gradient."""
    hrnet.incre_modules = hrnet.downsamp_modules = hrnet.final_layer = None
    hrnet.global_pool = nn.Identity()
    last = hrnet.stage4[-1]
    last.fuse_layers = last.fuse_layers[:1]
    return on_pixels(hrnet, finest=_First()), hrnet.stage4_cfg["num_channels"][0]


def _upsampled(resnet: Any, width: int) -> nn.Module:
    """Three doublings take a stride of 32 to the heatmaps' 4: the simple baseline of Xiao et al. (2018)."""
    resnet.global_pool = nn.Identity()
    layers: list[nn.Module] = []
    for channels in (resnet.num_features, width, width):
        double = nn.ConvTranspose2d(channels, width, 4, stride=2, padding=1, bias=False)
        layers += [double, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
    return on_pixels(resnet, upsampling=nn.Sequential(*layers))
