"""Trainers that this package makes for a user's module."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from pmh_lightning._compat import load_only_given_checkpoints, uncompiled
from pmh_lightning._namespaces import NAMESPACES
from pmh_lightning.errors import PMHError

QUIET = {"enable_progress_bar": False, "enable_model_summary": False}
ONE_DEVICE = {"devices": 1, "num_nodes": 1, "strategy": "auto"}


def namespace_of(module: object) -> Any:
    """None if this is no LightningModule."""
    for namespace in NAMESPACES:
        if isinstance(uncompiled(module), namespace.LightningModule):
            return namespace
    return None


def as_callbacks(given: Any) -> list[Any]:
    """A Trainer takes one callback, a list or None."""
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def trainer_for(module: LightningModule, options: Mapping[str, Any]) -> Trainer:
    try:
        trainer = namespace_of(module).Trainer(**options)
    except (ValueError, TypeError, MisconfigurationException) as error:
        raise PMHError(f"`trainer`: {error}") from error
    load_only_given_checkpoints(trainer)
    return trainer


def evaluator_for(module: LightningModule, options: Mapping[str, Any], callbacks: list[Any]) -> Trainer:
    """It writes nothing, shows every rank every sample, and leaves gradients possible."""
    logger = namespace_of(module).loggers.logger.DummyLogger()  # some modules write to theirs
    own = {"enable_checkpointing": False, "use_distributed_sampler": False, "inference_mode": False, "logger": logger}
    return trainer_for(module, {**options, **QUIET, **own, "callbacks": callbacks})


def stop_if_terminated(trainer: Trainer) -> None:
    """Lightning catches SIGTERM while a Trainer runs, and acts on it only between training steps."""
    if trainer.received_sigterm:
        raise SIGTERMException


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("pmh-lightning", "lightning", "torch")}


@contextmanager
def lightning_hushed() -> Iterator[None]:
    """Silence Lightning, since each of many Trainers would print its banner and advice."""

    def keep(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO

    prefixes = ("lightning.", "lightning_", "pytorch_lightning")
    loggers = [logging.getLogger(name) for name in list(logging.root.manager.loggerDict) if name.startswith(prefixes)]
    for logger in loggers:
        logger.addFilter(keep)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"(lightning|pytorch_lightning)\.")
            yield
    finally:
        for logger in loggers:
            logger.removeFilter(keep)
