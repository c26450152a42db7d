"""Makes a batch from another loader look like a training batch, so that the user's step can take it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pmh_lightning._batches.labels import find_inputs
from pmh_lightning._batches.nested import children_of, map_tensors, rebuilt, tensors_in
from pmh_lightning.errors import PMHError, choices_hint


def like_training_batch(batch: Any, template: Any) -> Any:
    """``batch`` in the precision of ``template``, which also supplies what it lacks, such as labels."""
    floats = {path: x.dtype for path, x in tensors_in(template) if x.is_floating_point()}
    return map_tensors(  # NumPy's arrays are of double precision
        _completed(batch, template),
        lambda path, x: x.to(floats.get(path, x.dtype)) if x.dtype == torch.float64 else x,
    )


def with_view(batch: Any, key: str | int | Mapping[str, str]) -> Any:
    """``batch`` with its inputs replaced by the second view of them that it holds under ``key``."""
    entries = children_of(batch)
    for name in [*key, *key.values()] if isinstance(key, Mapping) else [key]:
        if name not in entries:
            raise PMHError(f"`key`: a training batch has no entry {name!r}. {choices_hint(name, map(str, entries))}")
    if isinstance(key, Mapping):
        changed = {name: entries[view] for name, view in key.items()}
    elif isinstance(entries[key], Mapping) and entries[key].keys() <= entries.keys():
        changed = dict(entries[key])
    elif isinstance(batch, tuple | list):
        changed = {next(iter(entries)): entries[key]}
    else:
        inputs = find_inputs({name: entry for name, entry in entries.items() if name != key})
        if inputs is None:
            raise PMHError(f"`key`: say which entry {key!r} is the second view of, as in `key={{'text': {key!r}}}`.")
        changed = {inputs[0].partition(".")[0]: entries[key]}
    return rebuilt(batch, {**entries, **changed})


def _completed(batch: Any, template: Any) -> Any:
    found, wanted = find_inputs(batch), find_inputs(template)
    if found is None and isinstance(batch, tuple) and isinstance(template, tuple | list) and len(batch) < len(template):
        # The inputs are raw, such as texts that the model tokenises itself.
        return [
            *batch,
            *map_tensors(list(template[len(batch) :]), lambda path, x: x[torch.arange(len(batch[0])) % len(x)]),
        ]
    if found is None or wanted is None or not isinstance(template, tuple | list | Mapping):
        return batch[0] if isinstance(batch, tuple | list) and isinstance(template, Tensor) else batch
    first, (inputs_path, inputs) = found[1], wanted

    def filler(path: str, tensor: Tensor) -> Tensor:
        return tensor[torch.arange(len(first)) % len(tensor)] if tensor.shape[:1] == inputs.shape[:1] else tensor

    if isinstance(template, Mapping) and isinstance(batch, Mapping):
        if inputs_path not in dict(tensors_in(batch)):
            raise PMHError(
                f"A batch of {list(batch)} lacks {inputs_path!r}, the inputs of a training batch. "
                "Give its tensors the names that they have in training."
            )
        return batch if template.keys() <= batch.keys() else {**map_tensors(template, filler), **batch}
    if isinstance(template, Mapping):
        return map_tensors(template, lambda path, tensor: first if path == inputs_path else filler(path, tensor))
    given = list(batch) if isinstance(batch, tuple | list) else [batch]
    return (
        batch
        if len(given) == len(template) > 1
        else [*given, *map_tensors(list(template[len(given) :]), filler)][: len(template)]
    )
