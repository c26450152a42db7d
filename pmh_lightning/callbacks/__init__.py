"""The Lightning callbacks: PMH, the geometry monitor and the baselines."""

from pmh_lightning import _namespaces  # noqa: F401 (before any other module imports Lightning)
from pmh_lightning.callbacks.baselines.adversarial import VAT, AdversarialTraining
from pmh_lightning.callbacks.baselines.augmentation import TrivialAugment
from pmh_lightning.callbacks.baselines.base import Baseline
from pmh_lightning.callbacks.baselines.coral import DeepCORAL
from pmh_lightning.callbacks.baselines.deployment import AdaptiveBatchNorm, JointTraining, SelfTraining
from pmh_lightning.callbacks.baselines.environments import IRM, GroupDRO
from pmh_lightning.callbacks.baselines.feature_penalty import FeaturePenalty
from pmh_lightning.callbacks.baselines.jacobian import JacobianRegularization
from pmh_lightning.callbacks.baselines.projection import Projection
from pmh_lightning.callbacks.layer_output import LayerOutput
from pmh_lightning.callbacks.monitor import GeometryMonitor
from pmh_lightning.callbacks.pmh import PMHCallback

__all__ = [
    "IRM",
    "VAT",
    "AdaptiveBatchNorm",
    "AdversarialTraining",
    "Baseline",
    "DeepCORAL",
    "FeaturePenalty",
    "GeometryMonitor",
    "GroupDRO",
    "JacobianRegularization",
    "JointTraining",
    "LayerOutput",
    "PMHCallback",
    "Projection",
    "SelfTraining",
    "TrivialAugment",
]
