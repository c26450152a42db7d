"""Finds the ``signal`` arm's directions from the training data."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from pmh_lightning.callbacks.labels import find_labels
from pmh_lightning.callbacks.passes import injected
from pmh_lightning.callbacks.sandbox import sandboxed
from pmh_lightning.callbacks.watcher import EncoderWatcher
from pmh_lightning.errors import PMHError
from pmh_lightning.estimate.signal import signal_directions
from pmh_lightning.randomness import forked, generator_for

_MOST_ROWS = 4096
_MOST_NUMBERS = 2**26


class _Reached(BaseException):
    """Ends a step at the place where δ would be added."""


def estimate_signal(
    trainer: Trainer, watcher: EncoderWatcher, training_step: Callable[..., Any], args: tuple[Any, ...], seed: int
) -> Tensor:
    """Only ``training_step`` knows how a batch becomes the encoder's input, so it is run that far, in a sandbox."""
    module = trainer.lightning_module
    inputs: list[Tensor] = []
    targets: list[Tensor] = []

    def keep(x: Tensor) -> Tensor:
        inputs.append(x.detach().cpu().clone())
        raise _Reached

    trainable = {parameter: parameter.requires_grad for parameter in module.parameters()}
    with forked(module.device, seed), torch.compiler.set_stance("force_eager"):
        for batch in _sample_of_batches(trainer, seed):
            labels = find_labels(batch)
            with sandboxed(module, module.device), suppress(_Reached), watcher.watching(partial(injected, edit=keep)):
                training_step(batch, *args[1:])
                watcher.require_found("training_step")
                raise _not_found("some steps do not call the encoder")
            for parameter, requires_grad in trainable.items():  # the step may have toggled an optimiser
                parameter.requires_grad_(requires_grad)
            if labels is None or labels.shape[:1] != inputs[-1].shape[:1]:
                raise _not_found("the batch holds no label for each row that δ is added to")
            if inputs[-1].shape[1:] != inputs[0].shape[1:]:
                raise _not_found("the rows that δ is added to differ in shape")
            targets.append(labels.cpu())
            if sum(x.numel() for x in inputs) >= _MOST_NUMBERS:
                break
    return trainer.strategy.broadcast(signal_directions(torch.cat(inputs), torch.cat(targets))).cpu()


def _sample_of_batches(trainer: Trainer, seed: int) -> Iterator[Any]:
    """From a loader of our own: iterating the user's would change the order of their data."""
    loader: Any = trainer.train_dataloader
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset) or not loader.batch_size:
        raise _not_found("they are estimated only from one DataLoader with a batch_size and an indexed data set")
    order = torch.randperm(len(loader.dataset), generator=generator_for("cpu", seed, "signal"))  # type: ignore[arg-type]
    batches = [rows.tolist() for rows in order[:_MOST_ROWS].split(loader.batch_size)]
    if len(batches) > 1 and (loader.drop_last or len(batches[-1]) == 1) and len(batches[-1]) < loader.batch_size:
        batches.pop()
    for batch in DataLoader(loader.dataset, batch_sampler=batches, collate_fn=loader.collate_fn):
        batch = trainer.lightning_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
        yield trainer.strategy.batch_to_device(batch)


def _not_found(reason: str) -> PMHError:
    return PMHError(
        f"arm='signal' cannot find the directions that carry the label: {reason}. "
        "Pass them as signal=, a tensor (rank, *input shape), or leave this arm out."
    )
