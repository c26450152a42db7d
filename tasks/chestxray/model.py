from typing import Any

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from pmh_tasks.chestxray.files import FINDINGS
from pmh_tasks.vision.gathered import Gathered
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import MetricCollection
from torchmetrics.functional.classification import binary_auroc

from pmh_lightning.bases import Classifier, ScoredModule, adamw_on_a_cosine
from pmh_lightning.domains.images.backbones import on_pixels, timm_network


class FindingsAUROC(Gathered):
    """``auroc_FINDING`` for each finding that some samples have and some lack, and their mean as ``auroc``."""

    def __init__(self) -> None:
        super().__init__("logits", "findings")

    def compute(self) -> dict[str, Tensor]:
        _, logits, findings = self.gathered()
        chances = logits.cpu().double().sigmoid()  # in float32, confident samples would tie at 1
        each = {
            f"auroc_{name}": binary_auroc(chance, present).to(self.device, torch.float32)
            for name, chance, present in zip(FINDINGS, chances.T, findings.cpu().long().T, strict=True)
            if 0 < present.sum() < len(present)
        }
        return {"auroc": torch.tensor(list(each.values()), device=self.device).mean(), **each}


class ChestXrayClassifier(ScoredModule):
    """A timm network that gives a logit for each of ChestX-ray14's 14 findings, scored by ``auroc``.

    If there are shifts, it also logs the lowest ``auroc`` under any of them as ``worst_auroc``.

    Args:
        network: The name of a timm model, or ``local-dir:FOLDER`` for a folder that holds one.
        pretrained: Whether to start from the network's ImageNet weights.
        learning_rate: The learning rate at the peak of its schedule.
        weight_decay: The weight decay of the AdamW optimiser.
    """

    def __init__(
        self,
        network: str = "resnet50.a1_in1k",
        pretrained: bool = True,
        learning_rate: float = 3e-4,
        weight_decay: float = 0.05,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        encoder = timm_network(network, pretrained, num_classes=0)
        self.backbone = on_pixels(encoder)
        self.head = nn.Linear(encoder.head_hidden_size, len(FINDINGS))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.backbone(pixels))

    def training_step(self, batch: Any) -> Tensor:
        pixels, findings, _ = batch
        loss = F.binary_cross_entropy_with_logits(self(pixels), findings)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def make_metrics(self) -> MetricCollection:
        return MetricCollection({"findings": FindingsAUROC()})

    def update_metrics(self, metrics: MetricCollection, batch: Any) -> None:
        pixels, findings, rows = batch
        metrics["findings"].update(rows, self(pixels), findings)

    def on_validation_epoch_end(self) -> None:
        shifted = [metrics.compute()["auroc"] for _, metrics in self._scores[1:]]
        if shifted:
            self.log(f"{'test' if self.trainer.testing else 'val'}/worst_auroc", min(shifted), sync_dist=True)
        super().on_validation_epoch_end()

    on_test_epoch_end = on_validation_epoch_end

    def predict_step(self, batch: Any) -> Tensor:
        """The chance of each finding."""
        return self(batch[0]).sigmoid()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return adamw_on_a_cosine(self, self.learning_rate, self.weight_decay)


class PneumoniaClassifier(Classifier):
    """A timm network that tells X-rays with pneumonia from normal ones, scored by ``accuracy``.

    Args:
        network: The name of a timm model, or ``local-dir:FOLDER`` for a folder that holds one.
        pretrained: Whether to start from the network's ImageNet weights.
        learning_rate: The learning rate at the peak of its schedule.
        weight_decay: The weight decay of the AdamW optimiser.
    """

    def __init__(
        self,
        network: str = "resnet50.a1_in1k",
        pretrained: bool = True,
        learning_rate: float = 3e-4,
        weight_decay: float = 0.05,
    ) -> None:
        encoder = timm_network(network, pretrained, num_classes=0)
        super().__init__(on_pixels(encoder), encoder.head_hidden_size, 2)
        self.save_hyperparameters()
        self.learning_rate, self.weight_decay = learning_rate, weight_decay

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return adamw_on_a_cosine(self, self.learning_rate, self.weight_decay)
