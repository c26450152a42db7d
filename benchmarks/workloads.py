"""The models that are timed. Their weights and data are random, as neither affects the time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

CLASSES = 10


class Workload(nn.Module):
    """A backbone and a linear head. ``features`` takes noise of its own only for the hand-written steps."""

    def __init__(self, backbone: nn.Module, width: int, inputs: dict[str, Tensor], rows: int) -> None:
        super().__init__()
        self.backbone, self.head = backbone, nn.Linear(width, CLASSES)
        self.batch = {**inputs, "y": torch.randint(CLASSES, (rows,))}

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return self.head(self.features(batch))

    def features(self, batch: dict[str, Tensor], sigma: float = 0) -> Tensor:
        return self.backbone(_noisy(batch["x"], sigma))


class TextWorkload(Workload):
    backbone: Any

    def features(self, batch: dict[str, Tensor], sigma: float = 0) -> Tensor:
        embedded = _noisy(self.backbone.embeddings.word_embeddings(batch["input_ids"]), sigma)
        return self.backbone(inputs_embeds=embedded, attention_mask=batch["attention_mask"]).last_hidden_state[:, 0]


class GraphWorkload(Workload):
    def features(self, batch: dict[str, Tensor], sigma: float = 0) -> Tensor:
        from torch_geometric.nn import global_mean_pool

        nodes = self.backbone(_noisy(batch["x"], sigma), batch["edge_index"])
        return global_mean_pool(nodes, batch["graph"], len(batch["y"]))


def _noisy(x: Tensor, sigma: float) -> Tensor:
    return x + sigma * torch.randn_like(x) if sigma else x


def resnet18(rows: int) -> Workload:
    from pmh_tasks.cifar10.model import ResNet18

    return Workload(ResNet18().backbone, 512, {"x": torch.randn(rows, 3, 32, 32)}, rows)


def tiny_resnet(rows: int) -> Workload:
    """All of ResNet-18's layers and almost no arithmetic, so that the host is the limit, as it is for a fast GPU."""
    from pmh_tasks.cifar10.model import ResNet18

    return Workload(ResNet18(width=8).backbone, 64, {"x": torch.randn(rows, 3, 8, 8)}, rows)


def tiny_bert(rows: int) -> Workload:
    """The same for a transformer with dropout."""
    from transformers import DistilBertConfig, DistilBertModel

    ids = torch.randint(1, 100, (rows, 8))
    backbone = DistilBertModel(DistilBertConfig(vocab_size=100, dim=16, n_heads=2, hidden_dim=32))
    return TextWorkload(backbone, 16, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, rows)


def resnet50(rows: int) -> Workload:
    import timm

    return Workload(timm.create_model("resnet50", num_classes=0), 2048, {"x": torch.randn(rows, 3, 224, 224)}, rows)


def vit(rows: int) -> Workload:
    import timm

    backbone = timm.create_model("vit_tiny_patch16_224", num_classes=0)
    return Workload(backbone, 192, {"x": torch.randn(rows, 3, 224, 224)}, rows)


def distilbert(rows: int) -> Workload:
    from transformers import DistilBertConfig, DistilBertModel

    ids = torch.randint(1, 30_000, (rows, 48))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return TextWorkload(DistilBertModel(DistilBertConfig()), 768, inputs, rows)


def gin(rows: int) -> Workload:
    """Graphs of 40 nodes and 150 edges, about the size of those in PROTEINS."""
    from torch_geometric.nn import GIN

    edges = torch.randint(40, (2, rows, 150)) + 40 * torch.arange(rows)[:, None]
    inputs = {
        "x": torch.randn(40 * rows, 32),
        "edge_index": edges.flatten(1),
        "graph": torch.arange(rows).repeat_interleave(40),
    }
    return GraphWorkload(GIN(32, 128, num_layers=5, norm="batch_norm"), 128, inputs, rows)


def mlp(rows: int) -> Workload:
    backbone = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU())
    return Workload(backbone, 128, {"x": torch.randn(rows, 64)}, rows)


#: How to make each, and its batch size on a CPU and on a GPU.
WORKLOADS: dict[str, tuple[Callable[[int], Workload], int, int]] = {
    "resnet18": (resnet18, 16, 512),
    "resnet50": (resnet50, 4, 256),
    "vit": (vit, 8, 512),
    "distilbert": (distilbert, 8, 256),
    "gin": (gin, 128, 2048),
    "tiny_resnet": (tiny_resnet, 8, 8),
    "tiny_bert": (tiny_bert, 8, 8),
    "mlp": (mlp, 64, 64),
}
