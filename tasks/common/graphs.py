"""What the tasks on graphs share."""

from typing import Any

import torch
from torch_geometric.data import Batch, Data

from pmh_lightning.bases import SplitDataModule


class GraphDataModule(SplitDataModule):
    """A batch is a pair: the graphs joined into one, and their targets."""

    @staticmethod
    def collate(items: list[Any]) -> Any:
        graphs, targets = zip(*items, strict=True)
        return Batch.from_data_list(list(graphs)), torch.stack(targets)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Under a precision such as ``64-true``, Lightning casts tensors, but does not look inside graphs."""
        batch[0].apply(self.in_precision)
        return batch


def with_noise(attribute: str, sigma: float, item: tuple[Data, torch.Tensor]) -> tuple[Data, torch.Tensor]:
    """A copy of the graph with Gaussian noise on one attribute."""
    graph = item[0].clone()
    graph[attribute] += sigma * torch.randn_like(graph[attribute])
    return graph, item[1]
