from abc import ABC, abstractmethod
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from pmh_tasks.preference.language_model import Policy, Reader, Template, Tokens, load
from pmh_tasks.preference.pairs import Answer
from pmh_tasks.preference.scores import StyleScores
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.nn import functional as F
from transformers import GradientCheckpointingLayer

from pmh_lightning.bases import adamw_on_a_line, shift_names
from pmh_lightning.errors import require_number

_PRETRAINED = "Qwen/Qwen2.5-1.5B-Instruct"


class _PreferenceModule(LightningModule, ABC):
    """Gives each answer a reward, and learns to give the chosen one more (Bradley and Terry's model)."""

    def __init__(
        self, reader: type[Reader], pretrained: str, lora_rank: int, max_tokens: int, learning_rate: float
    ) -> None:
        super().__init__()
        model, tokenizer = load(pretrained, lora_rank)
        self.backbone: Any = reader(model)
        self.template = Template(tokenizer, max_tokens, getattr(model.config, "max_position_embeddings", None))
        self.learning_rate = learning_rate
        # The pretrained weights would add gigabytes to each run of a study.
        self.backbone.register_state_dict_post_hook(_without_frozen)
        self.backbone.register_load_state_dict_pre_hook(_with_frozen)

    def configure_model(self) -> None:
        """Under ModelParallelStrategy, each rank keeps its share of the weights, and gathers one block at a time."""
        if self.device_mesh is None or isinstance(self.backbone, FSDPModule):
            return
        self.strict_loading = False  # that strategy's loader passes by the hook that fills in the frozen weights
        blocks = [module for module in self.backbone.modules() if isinstance(module, GradientCheckpointingLayer)]
        for unit in (*blocks, *self.children()):
            fully_shard(unit, mesh=self.device_mesh["data_parallel"])
        if isinstance(self.backbone, Policy):
            register_fsdp_forward_method(self.backbone, "reference")

    @abstractmethod
    def rewards_and_features(self, tokens: Tokens) -> tuple[Tensor, Tensor]: ...

    def forward(self, answers: list[Answer]) -> Tensor:
        return self.rewards_and_features(self.encode(answers))[0]

    def encode(self, answers: list[Answer]) -> Tokens:
        return {name: tensor.to(self.device) for name, tensor in self.template(answers).items()}

    def training_step(self, batch: Any) -> Tensor:
        chosen, rejected = self(batch[0]).chunk(2)
        loss = -F.logsigmoid(chosen - rejected).mean()
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def on_validation_epoch_start(self) -> None:
        self._scores = StyleScores(shift_names(self.trainer), self.device)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._scores.update(*self.rewards_and_features(self.encode(batch[0])), batch_idx, dataloader_idx)

    def on_validation_epoch_end(self) -> None:
        stage = "test" if self.trainer.testing else "val"
        for name, metric in self._scores.metrics.items():
            # The metrics have joined the ranks already; the mean only keeps Lightning from advising a sync.
            self.log(f"{stage}/{name}", metric.compute(), prog_bar=name == "accuracy", sync_dist=True)
        del self._scores

    on_test_epoch_start = on_validation_epoch_start
    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end

    def predict_step(self, batch: Any) -> Tensor:
        """``(pairs, 2)``: the rewards of the chosen and of the rejected answer."""
        return self(batch[0]).view(2, -1).T

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return adamw_on_a_line(self, self.learning_rate, weight_decay=0.0)


class RewardModel(_PreferenceModule):
    """A reward model, which is a linear head on an answer's mean hidden state, trained with LoRA.

    Args:
        pretrained: The name on Hugging Face, or the folder, of a causal language model and its tokeniser.
        lora_rank: The rank of LoRA's update to each linear layer.
        max_tokens: The most tokens of a prompt and an answer together. The prompt gets up to half.
        learning_rate: The learning rate at the peak of its schedule.
    """

    def __init__(
        self, pretrained: str = _PRETRAINED, lora_rank: int = 16, max_tokens: int = 1024, learning_rate: float = 1e-4
    ) -> None:
        super().__init__(Reader, pretrained, lora_rank, max_tokens, learning_rate)
        self.save_hyperparameters()
        self.head = nn.Linear(self.backbone.model.get_output_embeddings().in_features, 1, bias=False)
        nn.init.zeros_(self.head.weight)  # hidden states are large, and a random head would start far from even

    def rewards_and_features(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        features = self.backbone(tokens)
        return self.head(features)[:, 0], features


class DPO(_PreferenceModule):
    """Direct preference optimisation (Rafailov et al., 2023) with LoRA. The reference is the model without it.

    Args:
        pretrained: The name on Hugging Face, or the folder, of a causal language model and its tokeniser.
        lora_rank: The rank of LoRA's update to each linear layer.
        max_tokens: The most tokens of a prompt and an answer together. The prompt gets up to half.
        learning_rate: The learning rate at the peak of its schedule.
        beta: The scale of the rewards. An answer's reward is this times the log of its probability over the
            reference's.
    """

    def __init__(
        self,
        pretrained: str = _PRETRAINED,
        lora_rank: int = 16,
        max_tokens: int = 1024,
        learning_rate: float = 1e-5,
        beta: float = 0.1,
    ) -> None:
        require_number("beta", beta, positive=True)
        super().__init__(Policy, pretrained, lora_rank, max_tokens, learning_rate)
        self.save_hyperparameters()
        self.beta = beta

    def rewards_and_features(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        features, log_probability = self.backbone(tokens)
        return self.beta * (log_probability - self.backbone.reference(tokens)), features


def _frozen(module: nn.Module, prefix: str) -> dict[str, Tensor]:
    return {prefix + name: p for name, p in module.named_parameters(remove_duplicate=False) if "lora_" not in name}


def _without_frozen(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name in _frozen(module, prefix):
        del state[name]


def _with_frozen(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    state.update(_frozen(module, prefix))
