from pathlib import Path
from typing import Any

from lightning.pytorch.utilities.types import OptimizerLRScheduler
from pmh_tasks.vision.gathered import Gathered
from torch import Tensor, nn
from torchmetrics import MetricCollection
from transformers import AutoConfig, ViTForImageClassification, ViTImageProcessor
from transformers.models.vit.modeling_vit import ViTLayer

from pmh_lightning.bases import Classifier, adamw_on_a_cosine
from pmh_lightning.domains.images.backbones import Normalize
from pmh_lightning.errors import PMHError, require_number

_CLASSES = 1000


class Top1(Gathered):
    def __init__(self) -> None:
        super().__init__("is_right")

    def compute(self) -> Tensor:
        return self.gathered()[1].mean()


class PretrainedViT(Classifier):
    """A vision transformer with its own 1,000-way head, of which the last blocks are fine-tuned.

    Args:
        network: The name on Hugging Face, or the folder, of a ViTForImageClassification trained on ImageNet.
        frozen_blocks: The number of first blocks that are not trained. If there are any, the embeddings are frozen too.
        learning_rate: The learning rate at the peak of its schedule.
        weight_decay: The weight decay of the AdamW optimiser.
    """

    def __init__(
        self,
        network: str = "google/vit-base-patch16-224",
        frozen_blocks: int = 8,
        learning_rate: float = 1e-5,
        weight_decay: float = 0.05,
    ) -> None:
        pretrained, normalize = _load(network)
        blocks = [module for module in pretrained.modules() if isinstance(module, ViTLayer)]
        require_number("frozen_blocks", frozen_blocks, at_most=len(blocks) - 1)
        for module in [pretrained.vit.embeddings, *blocks[:frozen_blocks]] if frozen_blocks else []:
            module.requires_grad_(False)
        super().__init__(_ClassToken(normalize, pretrained.vit), pretrained.config.hidden_size, _CLASSES)
        self.save_hyperparameters()
        self.head = pretrained.classifier
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.train()  # it was loaded in eval mode, which Lightning would keep

    def make_metrics(self) -> MetricCollection:
        return MetricCollection({"accuracy": Top1()})

    def update_metrics(self, metrics: MetricCollection, batch: Any) -> None:
        pixels, classes, rows = batch
        metrics.update(rows, (self(pixels).argmax(dim=1) == classes).float())

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return adamw_on_a_cosine(self, self.learning_rate, self.weight_decay)


class _ClassToken(nn.Module):
    def __init__(self, normalize: Normalize, vit: nn.Module) -> None:
        super().__init__()
        self.normalize, self.vit = normalize, vit

    def forward(self, pixels: Tensor) -> Tensor:
        return self.vit(self.normalize(pixels), interpolate_pos_encoding=True).last_hidden_state[:, 0]


def _load(network: str) -> tuple[Any, Normalize]:
    source = str(Path(network).expanduser()) if network.startswith("~") else network
    try:
        config = AutoConfig.from_pretrained(source)
        if config.model_type != "vit" or config.num_labels != _CLASSES:
            raise ValueError(f"it is a {config.model_type} with {config.num_labels} classes")
        processor = ViTImageProcessor.from_pretrained(source)
        return ViTForImageClassification.from_pretrained(source), Normalize(processor.image_mean, processor.image_std)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise PMHError(
            f"`model.network`: {network!r} could not be loaded as a ViT with {_CLASSES} classes ({reason}). Give its "
            "name on Hugging Face, or a folder that holds a download of it."
        ) from error
