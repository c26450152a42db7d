"""The penalties of the PMH authors' recipes, as values for the callback's ``distance``.

Each takes the layers' clean features, their perturbed ones, and the encoder's inputs by name.
"""

import torch
from torch import Tensor

from pmh_lightning.penalty import drift_penalty

Layers = list[Tensor]


def pooled_maps(clean: Layers, perturbed: Layers, inputs: dict[str, Tensor]) -> Tensor:
    """The drift of each feature map's mean over its positions, averaged over the layers."""
    return _mean_drift(*([layer.mean(dim=(2, 3)) for layer in side] for side in (clean, perturbed)))


def class_tokens(clean: Layers, perturbed: Layers, inputs: dict[str, Tensor]) -> Tensor:
    """The drift of each block's first token, averaged over the blocks."""
    return _mean_drift(*([layer[:, 0] for layer in side] for side in (clean, perturbed)))


def graphs_nodes_and_edges(clean: Layers, perturbed: Layers, inputs: dict[str, Tensor]) -> Tensor:
    """For a graph network whose layers are read before their ReLU.

    Half is the drift of each layer's mean over a graph, three tenths that of the last layer's nodes, and a fifth the
    squared difference between clean neighbours. That last part does not depend on the nuisance, and is the only one
    whose gradient goes through the clean pass.
    """
    clean, perturbed = ([layer.relu() for layer in side] for side in (clean, perturbed))
    graphs = _mean_drift(*([_by_graph(x, inputs) for x in side] for side in ([x.detach() for x in clean], perturbed)))
    source, target = clean[-1][_named("edge_index", inputs)]
    edges = (source - target).square().sum() / max(len(source), 1)
    return 0.5 * graphs + 0.3 * drift_penalty(clean[-1].detach(), perturbed[-1]) + 0.2 * edges


def molecules_atoms_and_output(clean: Layers, perturbed: Layers, inputs: dict[str, Tensor]) -> Tensor:
    """For two layers: the atoms' last features, and the standardised prediction.

    Seven tenths is the drift of the features, of which the molecules' means count 0.6 and the atoms 0.4. The rest is
    the squared change in the prediction.
    """
    (atoms, output), (moved_atoms, moved_output) = clean, perturbed
    molecules = drift_penalty(_by_graph(atoms, inputs), _by_graph(moved_atoms, inputs))
    features = 0.6 * molecules + 0.4 * drift_penalty(atoms, moved_atoms)
    return 0.7 * features + 0.3 * drift_penalty(output, moved_output, normalize=False)


def _mean_drift(clean: Layers, perturbed: Layers) -> Tensor:
    return torch.stack([drift_penalty(a, b) for a, b in zip(clean, perturbed, strict=True)]).mean()


def _by_graph(nodes: Tensor, inputs: dict[str, Tensor]) -> Tensor:
    from torch_geometric.nn import global_mean_pool  # the other recipes need no extra for graphs

    return global_mean_pool(nodes, _named("batch", inputs), len(_named("ptr", inputs)) - 1)


def _named(name: str, inputs: dict[str, Tensor]) -> Tensor:
    return next(x for path, x in inputs.items() if path.rpartition(".")[2] == name)
