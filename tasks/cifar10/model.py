from collections import OrderedDict

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import nn
from torchvision.models.resnet import BasicBlock

from pmh_lightning.bases import Classifier, one_cycle


class ResNet18(Classifier):
    """A ResNet-18 for 32-pixel images, trained with SGD on a one-cycle schedule.

    It has a 3×3 stem, with no pooling after it.

    Args:
        width: The number of channels in the first stage. 64 is the standard network. Below 8, torch's CPU kernels may
            crash.
        stem_stride: The stride of the first convolution. 2 halves the resolution of every stage, for a reduced run.
        learning_rate: The learning rate at the peak of its schedule.
        weight_decay: The weight decay of the SGD optimiser.
    """

    def __init__(
        self, width: int = 64, stem_stride: int = 1, learning_rate: float = 0.1, weight_decay: float = 5e-4
    ) -> None:
        stem = nn.Conv2d(3, width, 3, stem_stride, padding=1, bias=False)
        layers = OrderedDict(
            stem=nn.Sequential(stem, nn.BatchNorm2d(width), nn.ReLU(inplace=True)),
            layer1=nn.Sequential(BasicBlock(width, width), BasicBlock(width, width)),
            layer2=_halving_stage(width),
            layer3=_halving_stage(2 * width),
            layer4=_halving_stage(4 * width),
            pool=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        )
        super().__init__(nn.Sequential(layers), 8 * width, classes=10)  # type: ignore[arg-type]
        self.save_hyperparameters()
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.to(memory_format=torch.channels_last)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.SGD(
            self.parameters(), self.learning_rate, momentum=0.9, weight_decay=self.weight_decay, nesterov=True
        )
        return one_cycle(self, optimizer)


def _halving_stage(channels: int) -> nn.Sequential:
    """torchvision's ResNet fixes its width at 64, so the stages are put together here from its blocks."""
    shortcut = nn.Sequential(nn.Conv2d(channels, 2 * channels, 1, 2, bias=False), nn.BatchNorm2d(2 * channels))
    return nn.Sequential(BasicBlock(channels, 2 * channels, 2, shortcut), BasicBlock(2 * channels, 2 * channels))
