"""Penalise how far an encoder's features move under label-preserving nuisance, with one Lightning callback."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pmh_lightning import estimate
    from pmh_lightning.callbacks import GeometryMonitor, PMHCallback
    from pmh_lightning.serving import load_model

__all__ = ["GeometryMonitor", "PMHCallback", "estimate", "load_model"]


def __getattr__(name: str) -> Any:
    """On first use: Lightning takes seconds to import, with every optional package that torchmetrics finds."""
    if name in ("callbacks", "errors", "estimate", "metrics", "nuisance", "penalty"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in __all__:
        return getattr(
            importlib.import_module(f"{__name__}.{'serving' if name == 'load_model' else 'callbacks'}"), name
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
