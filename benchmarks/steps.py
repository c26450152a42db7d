"""Runs every variant's step in turn, round after round, so that drift in the machine's speed hits all alike."""

import itertools
import random
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from benchmarks.meter import counted, peak_growth, timed
from benchmarks.variants import CALLBACKS, InTurn, Steps
from benchmarks.workloads import Workload

#: The default penalises one batch in four, so times and operations are summed over four rounds.
CYCLE = 4


@dataclass
class Measurements:
    """By variant: the seconds of each timed step, the operations of each counted one, and a step's peak bytes."""

    seconds: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    operations: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    peak_bytes: dict[str, int] = field(default_factory=dict)


def measure(workload: Workload, variants: list[str], rounds: int, device: str, compile: bool) -> Measurements:
    """On a GPU, in bf16. Memory is taken in the first round, which has the callback's trial passes and a penalty."""
    untimed = 2 * CYCLE if compile or device == "cuda" else 1 + CYCLE
    shuffler = random.Random(0)
    turns = [(r, v) for r in range(untimed + rounds) for v in shuffler.sample(variants, len(variants))]
    module, start = Steps(workload), _Start([(-1, "plain"), *turns], untimed, counts=not compile)
    module.to(memory_format=torch.channels_last)
    batch = {
        name: (x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x).to(device)
        for name, x in workload.batch.items()
    }
    if compile:
        module.workload = torch.compile(workload)  # type: ignore[assignment]
    trainer = Trainer(
        accelerator=device,
        devices=1,
        precision="bf16-mixed" if device == "cuda" else "32-true",
        max_epochs=1,
        callbacks=[start, *(InTurn(variant) for variant in variants if variant in CALLBACKS), _Stop(start)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    # Through an iterator, as the warm-up variant would be refused in a run of known length.
    trainer.fit(module, itertools.repeat(batch, len(turns) + 1))
    return start.measurements


class _Start(Callback):
    """Comes before the PMH callbacks, so that their hooks are measured. Round -1 makes the optimiser's state."""

    def __init__(self, turns: list[tuple[int, str]], untimed: int, counts: bool) -> None:
        self._turns, self._untimed, self._counts = turns, untimed, counts
        self.measurements, self.running = Measurements(), ExitStack()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        round_number, variant = self._turns[batch_idx]
        pl_module.variant = variant  # type: ignore[assignment]
        pl_module.zero_grad()
        if round_number == 0:
            state = [tensor for state in trainer.optimizers[0].state.values() for tensor in state.values()]
            held = sum(tensor.nbytes for tensor in (*pl_module.parameters(), *state, *batch.values()))
            peaks = self.measurements.peak_bytes
            self.running.enter_context(peak_growth(pl_module.device, lambda size: peaks.update({variant: held + size})))
        elif 1 <= round_number <= CYCLE and self._counts:
            self.running.enter_context(counted(self.measurements.operations[variant].append))
        elif round_number >= self._untimed:
            self.running.enter_context(timed(pl_module.device, self.measurements.seconds[variant].append))


class _Stop(Callback):
    def __init__(self, start: _Start) -> None:
        self._start = start

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._start.running.close()
