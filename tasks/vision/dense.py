"""What the tasks with a target for each pixel share."""

from collections import OrderedDict
from pathlib import Path

from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import Conv2dNormActivation, FeaturePyramidNetwork

from pmh_lightning.domains.images.backbones import on_pixels, timm_network
from pmh_lightning.errors import PMHError, require_number

_STAGES = 4


def pyramid_backbone(network: str, pretrained: bool, width: int) -> nn.Sequential:
    """From pixels to ``width`` features at the resolution of the finest of a timm network's last four stages."""
    require_number("pyramid_width", width, positive=True)
    encoder = timm_network(network, pretrained, features_only=True, out_indices=_STAGES)
    return on_pixels(encoder, decoder=_Pyramid(encoder.feature_info.channels(), width))


def resized(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(maps, size, mode="bilinear")


def read_map(path: str | Path, holds: str) -> Image.Image:
    """A file of one number for each pixel. A palette is left as its indexes."""
    try:
        with Image.open(path) as image:
            image.load()
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise PMHError(f"{path} is not a whole image ({error}). Download or unpack it again.") from error
    if len(image.getbands()) > 1:
        raise PMHError(
            f"{path} is in colour ({image.mode}), but must hold each pixel's {holds}. Use the original file."
        )
    return image


class _Pyramid(nn.Module):
    """A feature pyramid (Lin et al., 2017), whose levels are summed at the finest."""

    def __init__(self, channels: list[int], width: int) -> None:
        super().__init__()
        self.levels = FeaturePyramidNetwork(channels, width, norm_layer=nn.BatchNorm2d)
        self.fuse = Conv2dNormActivation(width, width)

    def forward(self, stages: list[Tensor]) -> Tensor:
        finest, *others = self.levels(OrderedDict((str(place), stage) for place, stage in enumerate(stages))).values()
        return self.fuse(sum((resized(level, finest.shape[-2:]) for level in others), finest).relu())
