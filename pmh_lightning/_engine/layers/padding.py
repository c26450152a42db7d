"""Padding is no part of φ: how much of it a batch has must not change the penalty."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from pmh_lightning._batches.nested import last_name

# Whether a true entry marks a token (Hugging Face) or padding (torch.nn).
_MARKS_TOKENS = {
    "attention_mask": True,
    "src_key_padding_mask": False,
    "key_padding_mask": False,
    "padding_mask": False,
}


@dataclass(frozen=True)
class Padding:
    """The encoder's input at ``path`` is a mask ``(batch, positions)``."""

    path: str
    marks_tokens: bool

    def removed(self, features: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        """``features`` with zeros at the padding, if they are ``(batch, positions, ...)``."""
        tokens = self.tokens(inputs)
        if tokens is None or features.ndim < 3 or features.shape[:2] != tokens.shape:
            return features
        return features.masked_fill(~tokens.view(tokens.shape + (1,) * (features.ndim - 2)), 0)

    def tokens(self, inputs: Mapping[str, Tensor]) -> Tensor | None:
        """True where there is no padding."""
        mask = inputs.get(self.path)
        return None if mask is None else (mask != 0) == self.marks_tokens

    def __str__(self) -> str:
        return f"the padding that {self.path!r} marks"


def find_padding(inputs: Mapping[str, Tensor], aliases: Mapping[str, set[str]]) -> Padding | None:
    """A mask is known by its own name, or by one of the ``aliases`` under which the encoder passes it on."""
    for path, tensor in inputs.items():
        for name in (last_name(path), *sorted(aliases.get(path, ()))):
            if name in _MARKS_TOKENS and tensor.ndim == 2:
                return Padding(path, _MARKS_TOKENS[name])
    return None
