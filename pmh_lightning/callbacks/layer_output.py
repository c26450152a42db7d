from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from pmh_lightning._batches.calling import call_with
from pmh_lightning._batches.nested import map_tensors
from pmh_lightning._batches.pooling import first_features, pooled
from pmh_lightning._core.modes import in_eval_mode
from pmh_lightning.callbacks.patching import Patch
from pmh_lightning.callbacks.rehearsal import Enough
from pmh_lightning.errors import PMHError, require_choice


class LayerOutput:
    """An estimator's ``features``: from inputs to the output of one layer of ``model``, which runs in eval mode.

    Args:
        model: It is called with a batch's inputs or, if they are a mapping, with the items that it takes.
        layer: The layer's dotted name.
        dim: Average over positions, keeping this dimension: -1 for tokens, 1 for channels. Positions that the inputs'
            ``attention_mask`` marks as padding are left out.

    >>> LayerOutput(nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2)), "0")(torch.zeros(4, 3)).shape
    torch.Size([4, 5])
    """

    def __init__(self, model: nn.Module, layer: str, dim: int | None = None) -> None:
        require_choice("layer", layer, dict(model.named_modules(remove_duplicate=False)))
        self._model, self._layer, self._dim = model, layer, dim

    def __call__(self, inputs: Any) -> Tensor:
        model, found = self._model, []
        like = next(model.parameters(), torch.empty(0))
        inputs = map_tensors(
            inputs, lambda path, x: x.to(like, copy=True) if x.is_floating_point() else x.to(like.device)
        )

        def keep(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
            found.append(first_features(forward(*args, **kwargs), f"the output of {self._layer!r}")[1])
            raise Enough

        with in_eval_mode(model), Patch(model.get_submodule(self._layer), "forward", keep), suppress(Enough):
            call_with(model, inputs)
        if not found:
            raise PMHError(f"layer: {self._layer!r} is not called when the model runs. Name a submodule that is.")
        mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
        return found[0] if self._dim is None else pooled(found[0], [self._dim], mask)
