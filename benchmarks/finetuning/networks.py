"""The network of each data set, and how long it is trained. None of them knows of the deployment."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from pmh_tasks.har.model import ActivityClassifier
from torch import Tensor, nn
from transformers import AutoModel

from benchmarks.finetuning.data import TEXT_ENCODER
from pmh_lightning.bases import Classifier, adamw_on_a_cosine
from pmh_lightning.domains.images.backbones import on_pixels, timm_network

_TEXT_LAYERS = 2


@dataclass(frozen=True)
class Recipe:
    """A new ``backbone`` gives so many ``features``. With ``crops``, the training images are cropped and flipped."""

    backbone: Callable[[], nn.Module]
    features: int
    steps: int
    batch_size: int
    learning_rate: float
    crops: bool = False
    has_batch_norm: bool = True


class Network(Classifier):
    def __init__(self, recipe: Recipe, classes: int) -> None:
        super().__init__(recipe.backbone(), recipe.features, classes)
        self.learning_rate = recipe.learning_rate

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return adamw_on_a_cosine(self, self.learning_rate, 0.01)


class MeanOfTokens(nn.Module):
    """The first layers of a small sentence encoder, above frozen embeddings."""

    def __init__(self) -> None:
        super().__init__()
        self.transformer: Any = AutoModel.from_pretrained(TEXT_ENCODER, add_pooling_layer=False).train()
        self.transformer.encoder.layer = self.transformer.encoder.layer[:_TEXT_LAYERS]
        self.transformer.embeddings.requires_grad_(False)

    def forward(self, input_ids: Tensor) -> Tensor:
        mask = input_ids > 0
        states = self.transformer(input_ids, attention_mask=mask).last_hidden_state
        return (states * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)


def _three_stages() -> nn.Module:
    """A pretrained ResNet-18 without its last stage, which would see maps of 2 × 2 and take most of the time."""
    network = timm_network("resnet18.a1_in1k", True, num_classes=0)
    network.layer4 = nn.Identity()
    return on_pixels(network).to(memory_format=torch.channels_last)


def _four_layers(channels: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((channels, 16, 1), (16, 32, 2), (32, 64, 2), (64, 64, 1)):
        stride = 2 if inputs == 1 else stride  # a spectrogram is larger than a digit
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


RECIPES = {
    "pacs": Recipe(_three_stages, 256, 100, 32, 3e-3, crops=True),
    "digits": Recipe(lambda: _four_layers(3), 64, 200, 32, 5e-3),
    "spoken": Recipe(lambda: _four_layers(1), 64, 200, 32, 5e-3),
    "har": Recipe(lambda: ActivityClassifier(width=16).backbone, 32, 200, 32, 5e-3),
    "reviews": Recipe(MeanOfTokens, 384, 80, 16, 3e-4, has_batch_norm=False),
}
