"""Models that are stored without pickle, as a description and tensors, and that can be written as ONNX graphs.

A whole model maps encoded inputs to logits of shape ``(batch, classes)``, or to a quantity of shape ``(batch, 1)``.
"""

from pmh_lightning._portable.conversion import from_sklearn
from pmh_lightning._portable.curved import SignedRoot, Similarities, UnitLength
from pmh_lightning._portable.files import MODEL_FILE, load, save, serialised
from pmh_lightning._portable.stages import Affine, Chain, Constant, Ensemble, Projector, ReLU, Rescale, Stage
from pmh_lightning._portable.timm_backbone import TimmBackbone
from pmh_lightning._portable.trees import Trees

__all__ = [
    "MODEL_FILE",
    "Affine",
    "Chain",
    "Constant",
    "Ensemble",
    "Projector",
    "ReLU",
    "Rescale",
    "SignedRoot",
    "Similarities",
    "Stage",
    "TimmBackbone",
    "Trees",
    "UnitLength",
    "from_sklearn",
    "load",
    "save",
    "serialised",
]
