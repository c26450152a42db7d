"""A causal language model of Hugging Face under LoRA, which reads answers to prompts."""

import warnings
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from pmh_tasks.preference.pairs import Answer, Message
from pmh_tasks.text.pretrained import loading, refusal, require_vocabulary
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from pmh_lightning.errors import PMHError, require_number

_KIND = "a causal language model such as Qwen or GPT-2"
Tokens = dict[str, Tensor]


def load(pretrained: str, lora_rank: int) -> tuple[Any, Any]:
    """The model, without dropout and with LoRA on every linear layer but the last, and its tokeniser."""
    require_number("lora_rank", lora_rank, positive=True)
    with loading(pretrained, _KIND) as source:
        config, tokenizer = AutoConfig.from_pretrained(source), AutoTokenizer.from_pretrained(source)
        # With dropout, a policy would differ from its reference before it had learned anything.
        config.update(
            {name: 0.0 for name, value in config.to_dict().items() if "drop" in name and type(value) is float}
        )
        model = AutoModelForCausalLM.from_pretrained(source, config=config, dtype=torch.get_default_dtype())
    require_vocabulary(tokenizer, pretrained, _KIND)
    if tokenizer.eos_token_id is None or config.is_encoder_decoder or _sees_ahead(model):
        raise refusal(pretrained, f"is a {config.model_type} model, which does not write from left to right.", _KIND)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it by itself for GPT-2's layers
        lora = LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear")
        return get_peft_model(model, lora).train(), tokenizer


@torch.no_grad()
def _sees_ahead(model: Any) -> bool:
    """transformers also loads BERT and its kin as causal models, though they are not."""
    first, second = model(torch.tensor([[5, 6], [5, 7]], device=model.device)).logits[:, 0].float()
    return bool((first - second).norm() > 1e-4 * first.norm())


class Reader(nn.Module):
    """Gives each answer's features: the mean of its tokens' last hidden states."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tokens) -> Any:
        transformer = self.model.get_base_model().base_model  # without the logits, which are large
        return _mean_of_answer(transformer(**_inputs(tokens)).last_hidden_state, tokens)


class Policy(Reader):
    """Also gives each answer's log-probability."""

    def forward(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        output = self.model(**_inputs(tokens), output_hidden_states=True)
        return _mean_of_answer(output.hidden_states[-1], tokens), _log_probability(output.logits, tokens)

    @torch.no_grad()
    def reference(self, tokens: Tokens) -> Tensor:
        """The log-probability under the pretrained model."""
        with self.model.disable_adapter():
            return _log_probability(self.model(**_inputs(tokens)).logits, tokens)


class Template:
    """Turns answers into tokens. A long prompt loses its start, and a long answer its end."""

    def __init__(self, tokenizer: Any, max_tokens: int, positions: int | None) -> None:
        if max_tokens < 2:
            raise PMHError(f"`max_tokens`: got {max_tokens}, but a prompt and an answer need one each.")
        self._tokenizer, self._max_tokens = tokenizer, min(max_tokens, positions or max_tokens)

    def __call__(self, answers: list[Answer]) -> Tokens:
        ids, is_answer = [], []
        for answer in answers:
            prompt = self._prompt(answer.prompt)[-(self._max_tokens // 2) :]
            own = [*self._ids(answer.text, special=False), self._tokenizer.eos_token_id]
            ids.append(torch.tensor((prompt + own)[: self._max_tokens]))
            is_answer.append(torch.arange(len(ids[-1])) >= len(prompt))
        columns = {"input_ids": ids, "attention_mask": list(map(torch.ones_like, ids)), "is_answer": is_answer}
        return {name: pad_sequence(rows, batch_first=True) for name, rows in columns.items()}

    def _prompt(self, messages: tuple[Message, ...]) -> list[int]:
        if not self._tokenizer.chat_template:
            return self._ids("".join(f"{message.content}\n" for message in messages), special=True)
        chat = [message._asdict() for message in messages]
        text = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return self._ids(text, special=False)

    def _ids(self, text: str, special: bool) -> list[int]:
        return self._tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]


def _inputs(tokens: Tokens) -> dict[str, Any]:
    return {"input_ids": tokens["input_ids"], "attention_mask": tokens["attention_mask"], "use_cache": False}


def _mean_of_answer(states: Tensor, tokens: Tokens) -> Tensor:
    is_answer = tokens["is_answer"][..., None]
    return states.where(is_answer, 0).sum(dim=1) / is_answer.sum(dim=1)


def _log_probability(logits: Tensor, tokens: Tokens) -> Tensor:
    """A position's logits are for the token after it."""
    targets = tokens["input_ids"].where(tokens["is_answer"], -100).roll(-1, dims=1)  # the first is never an answer's
    return -F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none").view_as(targets).sum(1)
