from typing import Any

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from pmh_tasks.proteins.files import NODE_KINDS
from torch import Tensor, nn
from torch_geometric.data import Batch
from torch_geometric.nn import GCN, global_mean_pool
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC

from pmh_lightning.bases import Classifier


class ProteinsGCN(Classifier):
    """A classifier of graph convolutions with BatchNorm and a mean over the nodes, scored by ``accuracy`` and ``auc``.

    Args:
        width: The number of features of a node.
        depth: The number of graph convolutions.
        learning_rate: The learning rate that the Adam optimiser starts with. It is halved every 50 epochs.
    """

    def __init__(self, width: int = 128, depth: int = 4, learning_rate: float = 0.01) -> None:
        super().__init__(_GraphEncoder(width, depth), width, classes=2)
        self.save_hyperparameters()
        self.learning_rate = learning_rate

    def make_metrics(self) -> MetricCollection:
        return MetricCollection(
            {"accuracy": BinaryAccuracy(validate_args=False), "auc": BinaryAUROC(validate_args=False)}
        )

    def update_metrics(self, metrics: MetricCollection, batch: Any) -> None:
        graphs, labels = batch
        metrics.update(self(graphs).float().softmax(dim=1)[:, 1], labels)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.Adam(self.parameters(), self.learning_rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, step_size=50, gamma=0.5)]


class _GraphEncoder(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        # With an output size, PyG leaves the last layer bare. Jumping knowledge has it normalised like the others.
        self.gcn = GCN(NODE_KINDS, width, depth, norm="batch_norm", jk="last", normalize=False, add_self_loops=False)
        self.gcn.lin = nn.Identity()

    def forward(self, graphs: Batch) -> Tensor:
        """``(graphs, width)``. The edges are weighted once for all layers."""
        edges, weights = gcn_norm(graphs.edge_index, num_nodes=len(graphs.x), dtype=graphs.x.dtype)
        return global_mean_pool(self.gcn(graphs.x, edges, weights), graphs.batch, graphs.num_graphs)
