"""Any encoder as a module that gives one vector a sample."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from pmh_lightning._batches.calling import call_with, tokens_in
from pmh_lightning._batches.pooling import one_vector_a_row
from pmh_lightning.errors import PMHError

#: The entries of a Hugging Face output that hold features, the most finished first.
_OUTPUTS = ("image_embeds", "text_embeds", "pooler_output", "last_hidden_state", "logits")


class Pooled(nn.Module):
    """Gives ``(batch, features)``: the mean over a feature map's positions, or over the tokens that are not padding."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        if not isinstance(encoder, nn.Module):
            raise PMHError(f"`encoder`: got {type(encoder).__name__}. Give an nn.Module, such as `pretrained(name)`.")
        self.encoder = encoder

    def forward(self, inputs: Any) -> Tensor:
        return one_vector_a_row(_features_in(call_with(self.encoder, inputs)), tokens_in(inputs))


def _features_in(output: Any) -> Tensor:
    found = output
    if isinstance(output, Mapping):
        found = next((output[name] for name in _OUTPUTS if output.get(name) is not None), None)
    if not isinstance(found, Tensor) or found.ndim < 2:
        what = f"shape {tuple(found.shape)}" if isinstance(found, Tensor) else f"a {type(output).__name__}"
        raise PMHError(
            f"`encoder`: it gave {what}. Wrap it in a module that returns a tensor of shape (batch, features)."
        )
    return found
