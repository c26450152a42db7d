"""The methods that PMH is compared with. Like it, they need no change to the module."""

from pmh_lightning.callbacks.baselines.adversarial import VAT, AdversarialTraining
from pmh_lightning.callbacks.baselines.base import Baseline
from pmh_lightning.callbacks.baselines.coral import DeepCORAL
from pmh_lightning.callbacks.baselines.environments import IRM, GroupDRO
from pmh_lightning.callbacks.baselines.jacobian import JacobianRegularization
from pmh_lightning.callbacks.baselines.projection import Projection

__all__ = [
    "IRM",
    "VAT",
    "AdversarialTraining",
    "Baseline",
    "DeepCORAL",
    "GroupDRO",
    "JacobianRegularization",
    "Projection",
]
