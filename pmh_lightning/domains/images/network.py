"""The network that a study trains on two folders of images."""

from typing import Any

from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import nn

from pmh_lightning._storage.stages import Affine, Chain, Rescale, Stage
from pmh_lightning.bases.schedules import adamw_on_a_cosine
from pmh_lightning.domains.images.backbones import on_pixels, timm_network, timm_recipe
from pmh_lightning.domains.images.stages import TimmBackbone
from pmh_lightning.domains.network import SizedByData


class ImageClassifier(SizedByData):
    """A classifier of your own images: a timm backbone under a new head, all fine-tuned with AdamW.

    Args:
        network: The name of a timm model, or ``local-dir:FOLDER`` for a folder that holds one.
        pretrained: Whether to start from the network's published weights.
        learning_rate: The learning rate at the peak of its cosine schedule. The default suits timm's ResNets, and a
            transformer needs far less.
        weight_decay: The weight decay of the AdamW optimiser.
        size: The side of the images, in pixels. By default it is taken from the data.
        classes: The names of the classes, in the order of the outputs. By default they are taken from the data.
    """

    sizes = ("size", "classes")

    def __init__(
        self,
        network: str = "resnet18",
        pretrained: bool = True,
        learning_rate: float = 2e-3,
        weight_decay: float = 0.01,
        size: int | None = None,
        classes: list[str] | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.build_if_sized()

    def build(self) -> None:
        name, pretrained, size = (self.hparams[key] for key in ("network", "pretrained", "size"))
        self._network_options: dict[str, Any] = {"num_classes": 0}
        network = timm_network(name, pretrained, **self._network_options)
        if network.pretrained_cfg.get("fixed_input_size") and network.pretrained_cfg["input_size"][-1] != size:
            self._network_options["img_size"] = size
            network = timm_network(name, pretrained, **self._network_options)
        self.backbone = on_pixels(network)
        self.head = nn.Linear(network.head_hidden_size, len(self.hparams["classes"]))

    def portable(self) -> Stage:
        normalize, network = self.backbone.get_submodule("normalize"), self.backbone.get_submodule("network")
        mean, std = normalize.get_buffer("mean"), normalize.get_buffer("std")
        architecture, options = timm_recipe(self.hparams["network"])
        backbone = TimmBackbone(architecture, options | self._network_options, network.state_dict())
        return Chain(Rescale(1 / std, -mean / std), backbone, Affine(self.head.weight, self.head.bias))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return adamw_on_a_cosine(self, self.hparams["learning_rate"], self.hparams["weight_decay"])
