from typing import Any

from lightning.pytorch.utilities.types import OptimizerLRScheduler
from pmh_tasks.market1501.scores import Search
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import MetricCollection

from pmh_lightning.bases import ScoredModule, adamw_on_a_cosine
from pmh_lightning.domains.images.backbones import on_pixels, timm_network
from pmh_lightning.errors import PMHError


class ReIdentifier(ScoredModule):
    """A network that learns to name the training people, and whose batch-normalised features then find others.

    Args:
        network: The name of a timm model, or ``local-dir:FOLDER`` for a folder that holds one.
        pretrained: Whether to start from the network's ImageNet weights.
        people: The number of outputs of the head, which is the most people that the training set may show.
        learning_rate: The learning rate at the peak of its schedule.
        weight_decay: The weight decay of the AdamW optimiser.
    """

    def __init__(
        self,
        network: str = "resnet50.a1_in1k",
        pretrained: bool = True,
        people: int = 751,
        learning_rate: float = 3e-4,
        weight_decay: float = 0.05,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        encoder = timm_network(network, pretrained, num_classes=0)
        self.backbone = on_pixels(encoder, neck=nn.BatchNorm1d(encoder.head_hidden_size))
        self.head = nn.Linear(encoder.head_hidden_size, people, bias=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.backbone(pixels)

    def on_fit_start(self) -> None:
        people = getattr(getattr(self.trainer, "datamodule", None), "people", 0)
        if people > self.head.out_features:
            raise PMHError(f"`model.people`: the training set shows {people} people. Pass `--model.people {people}`.")

    def training_step(self, batch: Any) -> Tensor:
        pixels, classes, _ = batch
        loss = F.cross_entropy(self.head(self.backbone(pixels)), classes, label_smoothing=0.1)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def make_metrics(self) -> MetricCollection:
        return MetricCollection({"search": Search()})

    def on_validation_epoch_start(self) -> None:
        super().on_validation_epoch_start()
        clean, *shifted = (metrics["search"] for _, metrics in self._scores)
        for search in shifted:
            search.clean = clean

    on_test_epoch_start = on_validation_epoch_start

    def update_metrics(self, metrics: MetricCollection, batch: Any) -> None:
        pixels, people, cameras, is_query, rows = batch
        metrics["search"].update(rows, self.backbone(pixels), people, cameras, is_query)

    def predict_step(self, batch: Any) -> dict[str, Tensor]:
        pixels, people, cameras, is_query, _ = batch
        return {"embedding": F.normalize(self(pixels)), "person": people, "camera": cameras, "is_query": is_query == 1}

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return adamw_on_a_cosine(self, self.learning_rate, self.weight_decay)
