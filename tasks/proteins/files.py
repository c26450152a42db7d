"""PROTEINS as TU Dortmund's text files, and as Hugging Face's table of graphs."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pmh_tasks.common.layout import Layout
from pmh_tasks.common.public import PublicData, beside
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import coalesce, one_hot, remove_self_loops, unbatch

from pmh_lightning.domains.tables.delimited import read_text
from pmh_lightning.errors import PMHError

NODE_KINDS = 3  # helix, sheet and turn

_URL = "https://www.chrsmrrs.com/graphkerneldatasets/PROTEINS.zip"
_LAYOUT = Layout(
    "PROTEINS",
    f"Pass `--data.download true`, or get it from {_URL}.",
    """
    PROTEINS.zip, or its files in any subfolder:
      PROTEINS_A.txt
      PROTEINS_graph_indicator.txt
      PROTEINS_graph_labels.txt
      PROTEINS_node_labels.txt
    or Hugging Face's full.jsonl
    """,
)
PROTEINS = PublicData(
    _LAYOUT,
    "data/proteins",
    files=("PROTEINS_A.txt", "PROTEINS_full_A.txt", "full.jsonl"),
    archives=("PROTEINS.zip", "PROTEINS_full.zip"),
    urls={"PROTEINS.zip": _URL},
)


def read(root: Path) -> list[tuple[Data, Tensor]]:
    """Each graph, with one-hot node kinds as ``x``, and its class: 0 for an enzyme and 1 for another protein."""
    with PROTEINS.unpacked(PROTEINS.locate(root)) as file:
        return _read_json(file) if file.suffix.lower() == ".jsonl" else _read_text_files(file)


def _read_text_files(edge_file: Path) -> list[tuple[Data, Tensor]]:
    """PyG's reader drops a last line that has no line break, and does not check that the files agree."""
    graph_file, label_file, kind_file = (
        beside(edge_file, f"{edge_file.name[: -len('A.txt')]}{name}.txt", _LAYOUT)
        for name in ("graph_indicator", "graph_labels", "node_labels")
    )
    graph_of, labels, kinds = (_integers(file, 1)[0] for file in (graph_file, label_file, kind_file))
    edges, graph_of, labels = _integers(edge_file, 2) - 1, graph_of - 1, labels - 1
    _require(label_file, labels.unique().tolist() == [0, 1], "its classes are not 1 and 2")
    is_numbered = torch.equal(graph_of.unique_consecutive(), torch.arange(len(labels)))
    _require(graph_file, is_numbered, f"it does not number the {len(labels)} graphs of {label_file.name} in order")
    _require(kind_file, len(kinds) == len(graph_of), f"it has {len(kinds)} nodes, not {len(graph_of)}")
    _require(kind_file, kinds.min() >= 0 and kinds.max() < NODE_KINDS, "it has node labels outside 0 to 2")
    _require(edge_file, edges.min() >= 0 and edges.max() < len(kinds), "it names nodes that do not exist")
    _require(edge_file, torch.equal(*graph_of[edges]), "an edge joins two graphs")
    edges = coalesce(remove_self_loops(edges)[0])
    edge_counts, node_counts = graph_of[edges[0]].bincount(minlength=len(labels)), graph_of.bincount()
    _require(edge_file, edge_counts.all(), f"graph {edge_counts.argmin() + 1} has no edges")
    own_edges = (edges - (node_counts.cumsum(0) - node_counts)[graph_of[edges[0]]]).split(edge_counts.tolist(), dim=1)
    parts = zip(unbatch(one_hot(kinds, NODE_KINDS), graph_of), own_edges, labels, strict=True)
    return [(Data(x=x, edge_index=edge_index), label) for x, edge_index, label in parts]


def _read_json(file: Path) -> list[tuple[Data, Tensor]]:
    try:
        rows = pd.read_json(file, lines=True, encoding="utf-8-sig")
        items = [
            # Where a copy has the nodes' lengths too, they come before the kinds.
            (Data(x=torch.tensor(x).float()[:, -NODE_KINDS:], edge_index=torch.tensor(edges)), torch.tensor(y[0]))
            for x, edges, y in zip(rows["node_feat"], rows["edge_index"], rows["y"], strict=True)
        ]
        for graph, _ in items:
            graph.validate()
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise _damaged(file, f"{type(error).__name__}: {error}") from error
    _require(file, {label.item() for _, label in items} == {0, 1}, "its classes are not 0 and 1")
    _require(file, all(graph.num_features == NODE_KINDS for graph, _ in items), "its nodes lack their three kinds")
    return items


def _integers(file: Path, columns: int) -> Tensor:
    """``(columns, lines)``."""
    text = read_text(file)
    _require(file, text.strip(), "it is empty")
    try:
        values = np.loadtxt(text.replace(",", " ").splitlines(), dtype=np.int64, ndmin=2)
    except ValueError as error:
        raise _damaged(file, str(error).partition(";")[0].rstrip(".")) from error
    _require(file, values.shape[1] == columns, f"its lines hold {values.shape[1]} numbers, not {columns}")
    return torch.from_numpy(values.T.copy())


def _require(file: Path, holds: object, problem: str) -> None:
    if not holds:
        raise _damaged(file, problem)


def _damaged(file: Path, problem: str) -> PMHError:
    return PMHError(f"{file} is not as PROTEINS has it: {problem}. Download or unpack PROTEINS again.")
