"""One training step of one architecture under the default callback."""

import logging
import logging.handlers
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks.breadth.architectures import Architecture, Setup
from benchmarks.breadth.gpu_rounding import GpuRounding
from pmh_lightning import PMHCallback
from pmh_lightning.errors import PMHError, PMHWarning

PRECISIONS = ("float32", "bf16", "TF32")
RIGHT = "right"
_ANNOUNCED = re.compile(r"δ is added to (.*?); φ is (.*?')(?:, without|\.(?: |$))")


class _Module(L.LightningModule):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.model, self.loss = setup[0].train(), setup[2]

    def training_step(self, batch: Any) -> Tensor:
        return self.loss(self.model, batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.0)  # so that each precision starts from the same weights


def outcomes(architecture: Architecture, precisions: tuple[str, ...] = PRECISIONS) -> dict[str, str]:
    """For each precision, ``RIGHT`` or what went wrong."""
    torch.manual_seed(0)
    setup = architecture.make(architecture.name)
    return {precision: _outcome(architecture, setup, precision) for precision in precisions}


def _trainer(precision: str) -> L.Trainer:
    return L.Trainer(
        accelerator="cpu",
        precision="bf16-mixed" if precision == "bf16" else "32-true",
        max_steps=1,
        callbacks=[PMHCallback()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def _outcome(architecture: Architecture, setup: Setup, precision: str) -> str:
    batches: Any = [setup[1]]
    try:
        with _announcements() as said, GpuRounding() if precision == "TF32" else nullcontext():
            trainer = _trainer(precision)
            trainer.fit(_Module(setup), DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch))
    except (PMHError, PMHWarning) as error:
        return f"refused: {error}"
    found = next(filter(None, (_ANNOUNCED.search(record.getMessage()) for record in said)))
    place, features = (text.replace("of 'model.", "of '") for text in found.groups())
    if (place, features) != (architecture.place, architecture.features):
        return f"wrong: δ on {place}, and φ is {features}"
    penalty = float(trainer.callback_metrics["pmh/penalty"])
    return RIGHT if 0 < penalty < torch.inf else f"wrong: the penalty is {penalty}"


@contextmanager
def _announcements() -> Iterator[list[logging.LogRecord]]:
    """Keeps what Lightning would print, and makes our warnings errors."""
    logger, handler = logging.getLogger("lightning.pytorch.utilities.rank_zero"), logging.handlers.BufferingHandler(999)
    level, propagates = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", PMHWarning)
            yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagates
