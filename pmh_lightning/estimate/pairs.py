"""Estimators that are given each sample's own difference: from pairs, rewrites, augmentations and sequences."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pmh_lightning._batches.labels import find_inputs
from pmh_lightning._batches.nested import map_tensors
from pmh_lightning._batches.reading import Rows, items, require_order, require_rereadable
from pmh_lightning.errors import PMHError, require_number
from pmh_lightning.estimate.rows import Batch, FeatureFunction, read, require_same_shape, to_batch
from pmh_lightning.estimate.sketch import Sketch
from pmh_lightning.estimate.spectrum import principal_subspace
from pmh_lightning.nuisance import Nuisance, PerPosition, Subspace
from pmh_lightning.randomness import derive_seed, forked

Augmenter = Nuisance | Callable[[Tensor], Tensor]

_FRAMES_IN_A_STRETCH = 8


def from_pairs(
    clean: Rows, shifted: Rows, rank: int | None = None, *, features: FeatureFunction | None = None
) -> Subspace:
    """Estimate a nuisance from pairs that show the same sample without and with the shift.

    It keeps the strongest directions of ``shifted - clean``. The PMH papers call this family D1.

    Args:
        clean: The samples without the shift, as a tensor of shape ``(samples, ...)``, a Dataset or a DataLoader that
            does not shuffle. If a batch is a tuple, its first item is taken.
        shifted: The same samples in the same order, with the shift.
        rank: The number of directions to keep. By default it keeps those above the widest gap between the eigenvalues,
            and any further ones that hold up on held-out samples, up to 64.
        features: A function of a batch's inputs, such as a ``LayerOutput``. If it is given, its results are used in
            place of the inputs.

    Returns:
        A subspace whose ``basis`` has shape ``(rank, *input shape)``, and whose ``sigma`` is the root mean square of
        the differences along each direction.

    Raises:
        PMHError: If the sides differ in shape or number, are shuffled, are not finite or show no difference, or if
            ``rank`` is more than the differences span.

    Example:
        >>> clean = torch.zeros(4, 3)
        >>> nuisance = from_pairs(clean, clean + torch.tensor([0.0, 2.0, 0.0]))
        >>> nuisance.basis.abs(), nuisance.sigma
        (tensor([[0., 1., 0.]]), tensor([2.]))
    """
    return _from_views("clean", clean, {"shifted": shifted}, rank, features)


def from_rewrites(
    originals: Rows, rewrites: Sequence[Rows], rank: int | None = None, *, features: FeatureFunction | None = None
) -> Subspace:
    """Estimate a nuisance from texts and their rewrites in several styles.

    It keeps the strongest directions of each rewrite minus its original. The PMH papers call this family D7.

    Args:
        originals: The original samples, as a tensor of shape ``(samples, ...)``, a Dataset or a DataLoader that does
            not shuffle.
        rewrites: A list that holds, for each style, the same samples in the same order after rewriting.
        rank: The number of directions to keep. By default it keeps those above the widest gap between the eigenvalues,
            and any further ones that hold up on held-out samples, up to 64.
        features: A function of a batch's inputs, such as a ``LayerOutput``. If it is given, its results are used in
            place of the inputs. Token ids need one that gives a single vector for each text.

    Returns:
        A subspace whose ``basis`` has shape ``(rank, *input shape)``.

    Raises:
        PMHError: If the sides differ in shape or number, are shuffled, are not finite or show no difference, or if
            ``rank`` is more than the differences span.

    Example:
        >>> embeddings, style = torch.zeros(4, 3), torch.tensor([0.0, 2.0, 0.0])
        >>> from_rewrites(embeddings, [embeddings + style, embeddings - style]).sigma
        tensor([2.])
    """
    if not isinstance(rewrites, list | tuple) or not rewrites:
        raise PMHError("`rewrites`: give a list, with the rewritten samples of each style.")
    require_rereadable("originals", originals)
    return _from_views("originals", originals, {f"rewrites[{i}]": r for i, r in enumerate(rewrites)}, rank, features)


def from_augmentation(
    data: Rows,
    augmentation: Augmenter | Sequence[Augmenter],
    rank: int | None = None,
    *,
    draws: int = 1,
    features: FeatureFunction | None = None,
    seed: int = 0,
) -> Subspace:
    """Estimate a nuisance from what an augmentation does to the samples.

    It keeps the strongest directions of the augmented samples minus the clean ones. The PMH papers call this family D3.

    Args:
        data: The clean samples, as a tensor of shape ``(samples, ...)``, a Dataset or a DataLoader.
        augmentation: A function of a batch, a nuisance, or a list of these, each of which is applied on its own. A
            function is called once for each sample, since most transforms draw their parameters once a call.
        rank: The number of directions to keep. By default it keeps those above the widest gap between the eigenvalues,
            and any further ones that hold up on held-out samples, up to 64.
        draws: The number of times that each augmentation is applied to each sample.
        features: A function of a batch's inputs, such as a ``LayerOutput``. If it is given, its results are used in
            place of the inputs. The inputs are augmented before it sees them.
        seed: The seed of the augmentations' random numbers.

    Returns:
        A subspace whose ``basis`` has shape ``(rank, *input shape)``.

    Raises:
        PMHError: If there are no samples, if the augmentation changes their shape or changes nothing, or if ``rank`` is
            more than the differences span.

    Example:
        >>> from_augmentation(torch.zeros(8, 4), lambda x: x + torch.randn(())).basis.abs()
        tensor([[0.5000, 0.5000, 0.5000, 0.5000]])
    """
    modes = list(augmentation) if isinstance(augmentation, list | tuple) else [augmentation]
    if not modes or not all(isinstance(mode, Nuisance) or callable(mode) for mode in modes):
        raise PMHError("`augmentation`: give a function of a batch, a nuisance, or a list of them.")
    require_number("draws", draws, positive=True)
    sketch, seen = Sketch(rank), 0
    for item in items("data", data):
        clean = to_batch("data", item, features, seen)
        for turn, mode in enumerate(modes * draws):
            first, inputs = find_inputs(item) or ("", clean.values)
            with forked(inputs.device, derive_seed(seed, seen, turn)):
                changed = map_tensors(item, partial(_augmented, mode, first))
            augmented = to_batch("augmentation(data)", changed, features, seen)
            require_same_shape("data", clean.values.shape[1:], augmented)
            sketch.add(augmented.values - clean.values, units=seen + torch.arange(len(clean.values)))
        seen += len(clean.values)
    if seen == 0:
        raise PMHError("`data`: there are no samples to estimate from. Give at least one.")
    return principal_subspace(sketch, samples=seen, are_paired=True)


def from_sequences(
    data: Rows,
    rank: int | None = None,
    *,
    time_dim: int = 1,
    padding: float | None = None,
    features: FeatureFunction | None = None,
) -> PerPosition:
    """Estimate a nuisance from how frames change within sequences whose label stays the same.

    It keeps the strongest directions of each frame minus the one before. The PMH papers call this family D6.

    Args:
        data: The sequences, as a tensor of shape ``(samples, time, ...)``, a Dataset or a DataLoader. Batches may
            differ in length.
        rank: The number of directions to keep. By default it is chosen at the widest gap between the eigenvalues, up to
            64.
        time_dim: The dimension of a batch that is time.
        padding: The value that marks padding. A frame that holds nothing else is left out.
        features: A function of a batch's inputs, such as a ``LayerOutput``. If it is given, its results are used in
            place of the inputs.

    Returns:
        A nuisance for sequences of any length, or for single frames. Its ``nuisance`` is the subspace.

    Raises:
        PMHError: If the batches are not sequences, if no sequence has two frames, or if no frame changes.

    Example:
        >>> sequences = torch.arange(5.0).view(1, 5, 1) * torch.tensor([0.0, 2.0, 0.0])
        >>> from_sequences(sequences).nuisance.sigma
        tensor([2.])
    """
    sketch, seen = Sketch(rank), 0
    for batch in read("data", data, features):
        x = batch.values
        if x.ndim < 3 or not -x.ndim < time_dim < x.ndim or time_dim == 0:
            raise PMHError(
                f"`data`: batches of shape {tuple(x.shape)} are not sequences with `time_dim={time_dim}`. Give the "
                "shape (batch, time, features). For one sequence, pass `x[None]`."
            )
        frames = x.movedim(time_dim, 1)
        real = (
            torch.ones(frames.shape[:2], dtype=torch.bool) if padding is None else (frames != padding).flatten(2).any(2)
        )
        steps = real[:, 1:] & real[:, :-1]
        # Neighbouring differences share a frame, so a sequence is resampled in stretches.
        stretches = (seen + torch.arange(int(steps.sum()))) // _FRAMES_IN_A_STRETCH
        sketch.add(frames.diff(dim=1)[steps], units=stretches)
        seen += len(stretches)
    if seen == 0:
        raise PMHError("`data`: no sequence has two frames, so there is no difference to take. Give longer ones.")
    time = time_dim % x.ndim
    dims = range(2 - x.ndim, 0) if time == 1 else [dim for dim in range(1, x.ndim) if dim != time]
    return PerPosition(principal_subspace(sketch), list(dims))


def paired(
    first: str, left: Rows, second: str, right: Rows, features: FeatureFunction | None
) -> Iterator[tuple[Any, Any]]:
    """Yield ``right - left``, and whether their classes differ (or None), whatever the two sides' batch sizes."""
    for name, source in ((first, left), (second, right)):
        require_order(name, source)
    lefts, rights, count = _with_classes(read(first, left, features)), _with_classes(read(second, right, features)), 0
    a, b = next(lefts, None), next(rights, None)
    while a is not None and b is not None:
        require_same_shape(first, a.values.shape[1:], b)
        rows = min(len(a.values), len(b.values))
        differs = None if a.item is None or b.item is None else a.item[:rows] != b.item[:rows]
        yield b.values[:rows] - a.values[:rows], differs
        count += rows
        a, b = _after(rows, a) or next(lefts, None), _after(rows, b) or next(rights, None)
    if a is not None or b is not None:
        shorter, longer = (first, second) if a is None else (second, first)
        raise PMHError(
            f"`{shorter}` ends after {count} samples, but `{longer}` has more. Give one shifted sample for each clean "
            "one."
        )


def _from_views(
    name: str, clean: Rows, views: dict[str, Rows], rank: int | None, features: FeatureFunction | None
) -> Subspace:
    sketch, compared, relabelled = Sketch(rank), 0, 0
    for view, rows in views.items():
        seen = 0
        for differences, differs in paired(name, clean, view, rows, features):
            sketch.add(differences, units=seen + torch.arange(len(differences)))
            seen += len(differences)
            if differs is not None:
                compared, relabelled = compared + len(differs), relabelled + int(differs.sum())
    share = relabelled / compared if compared else None
    return principal_subspace(sketch, samples=seen, are_paired=True, relabelled=share)


def _with_classes(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Batches whose ``item`` is their classes, or None."""
    for batch in batches:
        labels = batch.labels()
        are_classes = labels is not None and labels.ndim == 1 and not labels.is_floating_point()
        yield Batch(batch.name, batch.values, labels if are_classes else None)


def _after(rows: int, batch: Batch) -> Batch | None:
    classes = None if batch.item is None else batch.item[rows:]
    return Batch(batch.name, batch.values[rows:], classes) if len(batch.values) > rows else None


def _augmented(mode: Any, wanted: str, path: str, x: Tensor) -> Tensor:
    if path != wanted:
        return x
    if isinstance(mode, Nuisance):
        x = x if x.is_floating_point() else x.float()
        return x + mode.sample(x)
    return torch.cat([mode(row.clone()) for row in x.split(1)])
