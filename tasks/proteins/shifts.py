from collections.abc import Callable
from functools import partial

from pmh_tasks.common.graphs import with_noise
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import dropout_edge

Item = tuple[Data, Tensor]


def without_edges(share: float, item: Item) -> Item:
    """A copy of the graph that loses each edge, in both its directions, with probability ``share``."""
    graph = item[0].clone()
    graph.edge_index = dropout_edge(graph.edge_index, share, force_undirected=True)[0]
    return graph, item[1]


SHIFTS: dict[str, Callable[[Item], Item]] = {
    **{f"noise_{sigma}": partial(with_noise, "x", sigma) for sigma in (0.05, 0.1, 0.15, 0.2)},
    **{f"dropped_edges_{share}": partial(without_edges, share) for share in (0.1, 0.3)},
}
