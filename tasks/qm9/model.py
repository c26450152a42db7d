from typing import Any

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from pmh_tasks.qm9.molecules import ELEMENTS, UNITS, Target
from torch import Tensor
from torch.nn import functional as F
from torch_geometric.data import Batch
from torch_geometric.nn import SchNet, global_add_pool
from torchmetrics import MeanAbsoluteError, MetricCollection

from pmh_lightning.bases import ScoredModule, one_cycle

_CUTOFF = 5.0  # ångström
_NOT_GROWING_WITH_SIZE = ("mu", "homo", "lumo", "gap")


class MoleculeRegressor(ScoredModule):
    """SchNet, which sees only distances between atoms, and so is invariant to rotation, reflection and translation.

    It predicts what a linear fit to the counts of the elements leaves over. The score is ``mae_UNIT``.

    Args:
        target: The property of the molecules to predict.
        width: The number of features of an atom.
        depth: The number of rounds of message passing.
        learning_rate: The learning rate at the peak of Adam's one-cycle schedule.
    """

    per_element: Tensor
    offset: Tensor
    scale: Tensor

    def __init__(self, target: Target = "u0", width: int = 128, depth: int = 6, learning_rate: float = 1e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.column, self.unit, self.learning_rate = list(UNITS).index(target), UNITS[target], learning_rate
        readout = "mean" if target in _NOT_GROWING_WITH_SIZE else "add"
        self.schnet = SchNet(width, width, depth, cutoff=_CUTOFF, interaction_graph=_near_pairs, readout=readout)
        self.register_buffer("per_element", torch.zeros(max(ELEMENTS.values()) + 1))
        self.register_buffer("offset", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))

    def setup(self, stage: str) -> None:
        if stage == "fit":
            data: Any = self.trainer.datamodule  # type: ignore[attr-defined]
            counts, values = F.pad(data.train_element_counts, (0, 1), value=1), data.train_properties[:, self.column]
            weights = torch.linalg.lstsq(counts, values.double(), driver="gelsd").solution
            self.per_element[list(ELEMENTS.values())] = weights[:-1].to(self.per_element)
            self.offset.fill_(weights[-1])
            self.scale.fill_((counts @ weights - values).square().mean().sqrt().clamp_min(1e-6))

    def forward(self, molecules: Batch) -> Tensor:
        """``(molecules,)``, in the target's unit."""
        linear = global_add_pool(self.per_element[molecules.z], molecules.batch, molecules.num_graphs) + self.offset
        rest = self.schnet(molecules.z, molecules.pos, molecules.batch).squeeze(1)
        return linear + self.scale * rest.to(linear)

    def training_step(self, batch: Any) -> Tensor:
        molecules, properties = batch
        loss = F.l1_loss(self(molecules), properties[:, self.column]) / self.scale
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def make_metrics(self) -> MetricCollection:
        return MetricCollection({f"mae_{self.unit}": MeanAbsoluteError()})

    def update_metrics(self, metrics: MetricCollection, batch: Any) -> None:
        molecules, properties = batch
        metrics.update(self(molecules), properties[:, self.column])

    def predict_step(self, batch: Any) -> Tensor:
        return self(batch[0])

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.Adam(self.parameters(), self.learning_rate)
        return one_cycle(self, optimizer)


def _near_pairs(positions: Tensor, molecule_of: Tensor) -> tuple[Tensor, Tensor]:
    """Pairs ``(2, pairs)`` of a molecule's atoms within the cutoff, and their distances.

    PyG's own search needs a compiled extension, and molecules this small need no search.
    """
    sizes = molecule_of.bincount()
    partners = sizes[molecule_of]
    source = torch.repeat_interleave(partners)
    place = torch.arange(len(source), device=source.device) - (partners.cumsum(0) - partners)[source]
    pairs = torch.stack([source, (sizes.cumsum(0) - sizes)[molecule_of[source]] + place])
    pairs = pairs[:, pairs[0] != pairs[1]]
    distances = (positions[pairs[0]] - positions[pairs[1]]).norm(dim=1)
    is_near = distances < _CUTOFF
    return pairs[:, is_near], distances[is_near]
