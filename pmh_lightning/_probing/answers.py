"""Keeps what a model says of each sample while it is being scored."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from pmh_lightning._batches.labels import find_labels
from pmh_lightning._engine import Patch, StepCallback
from pmh_lightning._probing.row_scores import Answers


class AnswerKeeper(StepCallback):
    """Takes the last output of the module or of one of its children in each step for the model's answer.

    That is a guess, so whoever uses the answers first checks that they give the score which the module logged.
    """

    def __init__(self) -> None:
        super().__init__()
        self._by_loader: dict[int, list[Answers | None]] = defaultdict(list)

    def by_loader(self) -> list[Answers | None]:
        """Empty if the samples were scored in another process."""
        return [Answers.joined(parts) if all(parts) else None for parts in self._by_loader.values()]  # type: ignore[arg-type]

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        name = "test_step" if trainer.testing else "validation_step"
        self._wrap_step(trainer, name, partial(self._step, pl_module, find_labels(batch), dataloader_idx))

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._unwrap_step()

    on_test_batch_start, on_test_batch_end = on_validation_batch_start, on_validation_batch_end

    def _step(
        self, module: LightningModule, labels: Tensor | None, loader: int, step: Callable[..., Any], *args: Any
    ) -> Any:
        last = None

        def keep(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            nonlocal last
            output = forward(*args, **kwargs)
            if isinstance(logits := getattr(output, "logits", output), Tensor):
                last = logits
            return output

        with ExitStack() as patches:
            for part in (module, *(child for child in module.children() if any(True for _ in child.parameters()))):
                patches.enter_context(Patch(part, "forward", keep))
            output = step(*args)
        self._by_loader[loader].append(None if last is None or labels is None else Answers.of(last, labels))
        return output
