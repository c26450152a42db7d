"""PMH in any training loop. ``PMHCallback`` and the callback for Hugging Face's Trainer run this same code."""

from pmh_lightning import _namespaces  # noqa: F401 (before any other module imports Lightning)
from pmh_lightning.training.plain import PMH

__all__ = ["PMH"]
