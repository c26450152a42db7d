"""PMH for Hugging Face's Trainer."""

import base64
import copy
import io
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from pmh_lightning._engine import Patch, PlainLoop
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.training.run import Training
from pmh_lightning.training.settings import Arguments

__all__ = ["PMHTrainerCallback"]

#: The state's name in ``trainer_state.json``. Under the class's name, the Trainer would try to rebuild the callback.
_STATE_KEY = "pmh"


class PMHTrainerCallback(TrainerCallback):
    """A callback that adds PMH's penalty to whatever loss a Hugging Face ``Trainer`` computes.

    It trains as ``PMHCallback`` does, and adds ``pmh/penalty``, ``pmh/weight`` and ``pmh/share`` to the Trainer's logs.
    Its state is saved in each checkpoint, and ``resume_from_checkpoint`` restores it.

    Args:
        trainer: The Trainer that the callback is added to. A callback is otherwise never shown the loss.
        nuisance: The distribution of δ, or a ``SecondView`` of the training samples. By default it is ``Generic()``,
            a broad mixture of changes for images and a noise that is scaled to the data for anything else.
        settings: Any other arguments of ``PMHCallback``, such as ``layers`` or ``arm``.

    Raises:
        PMHError: If an argument is unknown, is out of range or conflicts with another. A model or Trainer on which the
            penalty would be wrong is refused when training starts.

    Example:
        >>> from transformers import TrainingArguments
        >>> from pmh_lightning.nuisance import Isotropic
        >>> trainer = Trainer(nn.Linear(4, 2), TrainingArguments("runs", use_cpu=True))
        >>> trainer.add_callback(PMHTrainerCallback(trainer, Isotropic(0.01)))
    """

    def __init__(self, trainer: Trainer, nuisance: Nuisance | None = None, **settings: Any) -> None:
        if not isinstance(trainer, Trainer):
            raise PMHError(
                f"`trainer`: got a {type(trainer).__name__}. Make the Trainer first, and then call "
                "`trainer.add_callback(PMHTrainerCallback(trainer, nuisance))`."
            )
        self._trainer, self._training = trainer, Training(Arguments.of(nuisance, settings))
        self._patches = ExitStack()
        self._latest: dict[str, Tensor] = {}

    @property
    def estimate(self) -> Nuisance | None:
        """The nuisance with each ``Estimated`` replaced by its latest estimate, or None before there is one."""
        return self._training.estimate

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        trainer = self._trainer
        self._patches.close()  # those of a training that ended in an error
        self._check_trainer(state)
        self._training, self._latest = Training(self._training.arguments), {}
        if _STATE_KEY in state.stateful_callbacks:
            self._training.load_state_dict(_decoded(state.stateful_callbacks[_STATE_KEY]))
        self._loop = PlainLoop(
            trainer.model_wrapped,
            state.max_steps,
            lambda batches: state.global_step,
            given["train_dataloader"],
            [getattr(given["optimizer"], "optimizer", given["optimizer"])],  # Accelerate wraps it
        )
        self._training.check_loop(self._loop)
        self._training.attach(self._loop)
        self._training.start()
        self._patches.enter_context(Patch(trainer, "compute_loss", self._compute_loss))
        self._patches.enter_context(Patch(trainer, "log", self._log))
        self._patches.enter_context(Patch(state, "save_to_json", self._save_state))

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._training.after_backward()
        if not self._training.batches and self._training.settings.arm != "erm":
            raise PMHError(
                f"{type(self._trainer).__name__} took a step without calling `compute_loss`, so the penalty has no "
                "loss to join. Put `pmh_lightning.PMH` round the forward pass in its `training_step` instead."
            )

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._patches.close()
        self._training.finish()

    def _check_trainer(self, state: Any) -> None:
        trainer = self._trainer
        if state is not trainer.state:
            raise PMHError("`trainer`: the callback was made for another Trainer. Make one for each.")
        if sum(isinstance(callback, PMHTrainerCallback) for callback in trainer.callback_handler.callbacks) > 1:
            raise PMHError("A Trainer takes one PMHTrainerCallback. Add the nuisances with `+`, and give it the sum.")
        if trainer.is_deepspeed_enabled:
            raise PMHError(
                "PMHTrainerCallback does not support DeepSpeed, which gathers weights in an order that a second pass "
                "would upset. Use DDP."
            )

    def _compute_loss(self, compute_loss: Callable[..., Any], model: nn.Module, inputs: Any, **options: Any) -> Any:
        if not model.training or options.get("return_outputs"):  # evaluation calls it too
            return compute_loss(model, inputs, **options)
        share = self._share_of_step(options.get("num_items_in_batch"))

        def step(batch: Any) -> Tensor:
            return compute_loss(model, copy.copy(batch), **options) / share  # it may take the labels out of the batch

        self._loop.step, self._loop.current_epoch = step, int(self._trainer.state.epoch)
        wrapper = self._training.begin_batch(inputs)
        loss = step(inputs) if wrapper is None else wrapper(step, inputs)
        self._training.end_batch(loss, may_wait=False)
        self._latest.update(self._training.logged_values())
        return loss * share

    def _share_of_step(self, items: Any) -> float:
        """The Trainer divides a loss by the number of accumulated batches, unless it takes it to be divided already."""
        trainer = self._trainer
        is_divided = getattr(trainer, "loss_is_scaled_for_ga", None)  # earlier versions of transformers lack it
        if is_divided is None:
            is_divided = (trainer.model_accepts_loss_kwargs and items is not None) or trainer.compute_loss_func
        return 1 / trainer.current_gradient_accumulation_steps if is_divided else 1.0

    def _log(self, log: Callable[..., None], logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """The loggers come before this callback, so they would not see what ``on_log`` added."""
        if "loss" in logs:
            self._training.health.review()
            logs.update({f"pmh/{name}": float(value) for name, value in self._latest.items()})
        log(logs, *args, **kwargs)

    def _save_state(self, save_to_json: Callable[[str], None], path: str) -> None:
        """A callback is not told which checkpoint training resumes from, so its state travels in the Trainer's."""
        self._trainer.state.stateful_callbacks[_STATE_KEY] = _encoded(self._training.state_dict())
        save_to_json(path)


def _encoded(state: dict[str, Any]) -> str:
    file = io.BytesIO()
    torch.save(state, file)
    return base64.b64encode(file.getvalue()).decode()


def _decoded(text: str) -> dict[str, Any]:
    return torch.load(io.BytesIO(base64.b64decode(text)), map_location="cpu", weights_only=True)
