"""The Lightning callbacks, and the only code that hooks a model."""

from pmh_lightning.callbacks.baselines import (
    IRM,
    VAT,
    AdversarialTraining,
    Baseline,
    DeepCORAL,
    GroupDRO,
    JacobianRegularization,
    Projection,
)
from pmh_lightning.callbacks.layer_output import LayerOutput
from pmh_lightning.callbacks.monitor import GeometryMonitor
from pmh_lightning.callbacks.pmh import PMHCallback

__all__ = [
    "IRM",
    "VAT",
    "AdversarialTraining",
    "Baseline",
    "DeepCORAL",
    "GeometryMonitor",
    "GroupDRO",
    "JacobianRegularization",
    "LayerOutput",
    "PMHCallback",
    "Projection",
]
