"""Perturbation Manifold Harmonisation (PMH) for PyTorch Lightning.

PMH penalises how far an encoder's features move under a nuisance, which is a change of the input that keeps the label.
``PMHCallback`` adds that penalty to the training of any LightningModule.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pmh_lightning import estimate
    from pmh_lightning.callbacks import GeometryMonitor, PMHCallback
    from pmh_lightning.serving import load_model
    from pmh_lightning.training import PMH

__all__ = ["PMH", "GeometryMonitor", "PMHCallback", "estimate", "load_model"]


def __getattr__(name: str) -> Any:
    """Import a public name on first use, because Lightning and torchmetrics take seconds to import."""
    if name in ("callbacks", "errors", "estimate", "metrics", "nuisance", "penalty"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in __all__:
        home = {"load_model": "serving", "PMH": "training"}.get(name, "callbacks")
        return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
