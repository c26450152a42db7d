"""Runs a frozen encoder over clean and augmented data, once."""

from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from pmh_lightning._batches.calling import inputs_and_labels, placed_for
from pmh_lightning._batches.nested import map_tensors, tensors_in
from pmh_lightning._batches.reading import Rows, as_columns, items
from pmh_lightning._modes import in_eval_mode
from pmh_lightning.adapters.augmentation import PlacedNuisance, as_nuisance
from pmh_lightning.adapters.cache import DEFAULT_CACHE, FeatureCache
from pmh_lightning.adapters.digest import digest
from pmh_lightning.adapters.pooled import Pooled
from pmh_lightning.errors import PMHError, require_count
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.randomness import derive_seed, forked

_BATCH_SIZE = 64
_WITNESS_ROWS = 2


@dataclass(frozen=True, eq=False)
class Features:
    """An encoder's features of some samples, both clean and augmented. ``extract`` makes them.

    Index them with a slice or a tensor of indices to take some of the samples.

    Attributes:
        clean: The features of the clean inputs, of shape ``(samples, width)``.
        augmented: The features under each draw of the nuisance, of shape ``(draws, samples, width)``.
        labels: Each sample's class, or None. A negative class marks a sample without one. Labels serve only to score
            adapters, and not to train them.

    Raises:
        PMHError: If the shapes do not fit each other, or if a feature is not finite.

    Example:
        >>> Features(torch.zeros(10, 4), torch.ones(3, 10, 4))[:6]
        Features(rows=6, width=4, draws=3, labelled=False)
    """

    clean: Tensor
    augmented: Tensor
    labels: Tensor | None = None

    def __post_init__(self) -> None:
        clean, augmented = tuple(self.clean.shape), tuple(self.augmented.shape)
        if len(clean) != 2 or augmented[1:] != clean or 0 in augmented:
            raise PMHError(
                f"Features: `clean` has shape {clean} and `augmented` has {augmented}, but they must be (samples, "
                "width) and (draws, samples, width). For one draw, pass `augmented[None]`."
            )
        if self.labels is not None and self.labels.shape != clean[:1]:
            raise PMHError(f"Features: `labels` has shape {tuple(self.labels.shape)}. Give one class for each sample.")
        if not (self.clean.isfinite().all() and self.augmented.isfinite().all()):
            raise PMHError("Features: they hold NaN or infinity. Check the data, and the encoder's precision.")
        for name in ("clean", "augmented"):
            object.__setattr__(self, name, getattr(self, name).detach().float().cpu())

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(self, rows: Tensor | slice) -> "Features":
        return Features(self.clean[rows], self.augmented[:, rows], None if self.labels is None else self.labels[rows])

    def __repr__(self) -> str:
        draws, rows, width = self.augmented.shape
        return f"Features(rows={rows}, width={width}, draws={draws}, labelled={self.labels is not None})"


def require_features(argument: str, given: object) -> None:
    if not isinstance(given, Features):
        raise PMHError(
            f"`{argument}`: got {type(given).__name__}. Give what `extract(encoder, data, nuisance)` returns."
        )


def extract(
    encoder: nn.Module,
    data: Rows,
    nuisance: Nuisance | Callable[[Tensor], Tensor],
    *,
    draws: int = 3,
    cache: str | Path | None = DEFAULT_CACHE,
    seed: int = 0,
    progress: bool | str = True,
) -> Features:
    """Run a frozen encoder over some data, clean and under a nuisance, and collect its features.

    Args:
        encoder: Any module. It runs in eval mode on the device of its weights, and is left as it was. Sequences and
            feature maps in its output are averaged over their positions.
        data: A tensor, a pair ``(x, y)``, a Dataset or a DataLoader. If a batch is a tuple, its first item is the
            input. If it is a mapping, its items other than the labels are the encoder's keyword arguments.
        nuisance: A nuisance, or a function such as a torchvision transform, which is called once for each sample.
        draws: The number of times that each sample is augmented.
        cache: The folder where features are kept between calls, or None to keep nothing.
        seed: The seed of the augmentations, and of whatever is random in the data.
        progress: Whether to show a progress bar. A string shows one with that title.

    Returns:
        The features on the CPU, with the samples' classes if the data has them.

    Raises:
        PMHError: If the data is empty, if the nuisance does not suit it, or if the encoder gives no finite features.

    Example:
        >>> from pmh_lightning.nuisance import Isotropic
        >>> extract(nn.Linear(3, 8), torch.randn(10, 3), Isotropic(0.1), cache=None, progress=False)
        Features(rows=10, width=8, draws=3, labelled=False)
    """
    nuisance, pooled = as_nuisance(nuisance), Pooled(encoder)
    require_count("draws", draws)
    views: list[Tensor] = []
    labels: list[Tensor | None] = []
    rows, augmentation = 0, None
    with torch.no_grad(), in_eval_mode(encoder), forked(torch.device("cpu"), derive_seed("adapter data", seed)):
        for batch in _batches(data, progress):
            inputs, classes = _inputs_and_classes(batch)
            if augmentation is None:
                augmentation = PlacedNuisance(nuisance, encoder, _first_rows(inputs))
                encode = _CachedEncoder(pooled, cache, inputs)
            found = [encode(inputs, "", nullcontext())]
            for draw in range(draws):
                parts = ("adapter", seed, draw, rows)
                found.append(
                    encode(augmentation.applied(inputs, parts), augmentation.key(parts), augmentation.at_layers(parts))
                )
            views.append(torch.stack(found))
            labels.append(classes if classes is not None and len(classes) == len(found[0]) else None)
            rows += len(found[0])
    if not views:
        raise PMHError("`data`: it has no samples. Give at least one.")
    joined, known = torch.cat(views, dim=1), [classes for classes in labels if classes is not None]
    return Features(joined[0], joined[1:], torch.cat(known) if len(known) == len(labels) else None)


class _CachedEncoder:
    def __init__(self, pooled: Pooled, cache: str | Path | None, first_inputs: Any) -> None:
        self._pooled = pooled
        self._cache = FeatureCache(None if cache is None else Path(cache).expanduser(), pooled.encoder)
        self._witness = self._run(_first_rows(first_inputs), nullcontext())

    def __call__(self, inputs: Any, key: str | None, hooks: AbstractContextManager[Any]) -> Tensor:
        compute = partial(self._run, inputs, hooks)
        if key is None:
            return compute()
        besides_tensors = "" if isinstance(inputs, Tensor) else repr(map_tensors(inputs, lambda path, x: path))
        return self._cache.fetch(digest(tensors_in(inputs), key + besides_tensors), self._witness, compute)

    def _run(self, inputs: Any, hooks: AbstractContextManager[Any]) -> Tensor:
        with hooks:
            features = self._pooled(placed_for(self._pooled, inputs)).float().cpu()
        if not features.isfinite().all():
            raise PMHError("`encoder`: it gave NaN or infinity. Check the data, the nuisance's size and the precision.")
        return features


def _batches(data: Rows, progress: bool | str) -> Iterator[Any]:
    total: int | None
    columns = as_columns("data", data)
    if columns is not None:
        data = columns
        total = -(-len(columns[0]) // _BATCH_SIZE)
    else:
        data = DataLoader(data, _BATCH_SIZE) if isinstance(data, Dataset) else data
        total = len(data) if isinstance(getattr(data, "dataset", data), Sized) else None
    title = progress if isinstance(progress, str) else "Features"
    yield from track(items("data", data), title, total, console=Console(stderr=True), disable=not progress)


def _inputs_and_classes(batch: Any) -> tuple[Any, Tensor | None]:
    inputs, labels = inputs_and_labels(batch)
    if next(tensors_in(inputs), None) is None:
        raise PMHError(f"`data`: a batch's input is a {type(inputs).__name__} without tensors. Convert it to tensors.")
    are_classes = labels is not None and labels.ndim == 1 and not labels.is_floating_point()
    return inputs, labels.long().cpu() if labels is not None and are_classes else None


def _first_rows(inputs: Any) -> Any:
    """Inputs whose parts differ in length, such as a graph's, cannot be cut."""
    if len({x.shape[:1] for _, x in tensors_in(inputs)}) > 1 or not isinstance(inputs, Tensor | Mapping):
        return inputs
    return map_tensors(inputs, lambda path, x: x[:_WITNESS_ROWS])
