from typing import Any

from torch import Tensor, nn

from pmh_lightning._batches.calling import placed_for, tokens_in
from pmh_lightning._batches.pooling import pooled
from pmh_lightning._engine import layer_output
from pmh_lightning._modes import in_eval_mode
from pmh_lightning.errors import PMHError, require_choice


class LayerOutput:
    """A function from a model's inputs to the output of one of its layers, to pass to an estimator as ``features``.

    The model runs in eval mode. The result has shape ``(batch, ...)``, or ``(batch, width)`` if ``dim`` is given.

    Args:
        model: The model. It is called with a batch's inputs or, if they are a mapping, with the items that it takes.
        layer: The dotted name of the layer.
        dim: The dimension to keep while the output is averaged over its positions: -1 for tokens, or 1 for channels.
            Positions that the inputs' ``attention_mask`` marks as padding are left out. By default nothing is averaged.

    Raises:
        PMHError: If the model has no such layer, or does not call it.

    Example:
        >>> import torch
        >>> LayerOutput(nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2)), "0")(torch.zeros(4, 3)).shape
        torch.Size([4, 5])
    """

    def __init__(self, model: nn.Module, layer: str, dim: int | None = None) -> None:
        require_choice("layer", layer, dict(model.named_modules(remove_duplicate=False)))
        self._model, self._layer, self._dim = model, layer, dim

    def __call__(self, inputs: Any) -> Tensor:
        inputs = placed_for(self._model, inputs)
        with in_eval_mode(self._model):
            found = layer_output(self._model, self._layer, inputs)
        if found is None:
            raise PMHError(f"`layer`: {self._layer!r} is not called when the model runs. Name a submodule that is.")
        return found if self._dim is None else pooled(found, [self._dim], tokens_in(inputs))
