"""Estimators from variation that is known to leave the label alone: within a class, or in named coordinates."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from pmh_lightning._batches.reading import Rows
from pmh_lightning.errors import PMHError, require_choice
from pmh_lightning.estimate.groups import Residuals
from pmh_lightning.estimate.rows import FeatureFunction, read
from pmh_lightning.estimate.sketch import Sketch
from pmh_lightning.estimate.spectrum import principal_subspace
from pmh_lightning.nuisance import AtTokens, PerPosition, Subspace


def from_class_scatter(data: Rows, rank: int | None = None, *, features: FeatureFunction | None = None) -> Subspace:
    """Estimate a nuisance from how samples vary within their class.

    It keeps the strongest directions of the covariance within a class, pooled over the classes.

    Args:
        data: The samples with their classes, as a pair ``(x, y)`` of tensors, or a Dataset or DataLoader that gives
            both.
        rank: The number of directions to keep. By default it is chosen at the widest gap between the eigenvalues, up to
            64.
        features: A function of a batch's inputs, such as a ``LayerOutput``. If it is given, its results are used in
            place of the inputs.

    Returns:
        A subspace whose ``basis`` has shape ``(rank, *input shape)``.

    Raises:
        PMHError: If the samples have no integer classes, or if no class has two samples that differ.

    Example:
        >>> x = torch.tensor([[0.0, -1.0], [0.0, 1.0], [5.0, -1.0], [5.0, 1.0]])
        >>> from_class_scatter((x, torch.tensor([0, 0, 1, 1]))).basis.abs()
        tensor([[0., 1.]])
    """
    return _scatter(((batch.values, batch.classes()) for batch in read("data", data, features)), rank)


def from_coordinates(
    data: Rows,
    coordinates: Sequence[int | str] | Tensor,
    rank: int | None = None,
    *,
    names: Sequence[str] | None = None,
    features: FeatureFunction | None = None,
) -> Subspace:
    """Estimate a nuisance that is known to lie in certain coordinates, from the data's covariance in them.

    All other coordinates are left alone. The PMH papers call this family D5.

    Args:
        data: The samples, as a tensor of shape ``(samples, ...)``, a Dataset or a DataLoader.
        coordinates: The coordinates that hold the nuisance, as indices or names along a sample's last dimension, or as
            a boolean mask that broadcasts to a sample.
        rank: The number of directions to keep. By default all are kept, if there are at most 64.
        names: The names of all entries of the last dimension, in order. They are needed if ``coordinates`` holds names.
        features: A function of a batch's inputs, such as a ``LayerOutput``. If it is given, its results are used in
            place of the inputs.

    Returns:
        A subspace whose ``basis`` has shape ``(rank, *input shape)``.

    Raises:
        PMHError: If ``coordinates`` chooses nothing or does not fit the samples, or if those coordinates never vary.

    Example:
        >>> from_coordinates(torch.randn(50, 3), ["gain"], names=["age", "gain", "size"]).basis.abs()
        tensor([[0., 1., 0.]])
    """
    batches = read("data", data, features)
    return _scatter(
        ((b.values * _mask(coordinates, names, b.values.shape[1:]), None) for b in batches), rank, keeps_range=True
    )


def from_tokens(
    embedding: Tensor | nn.Embedding, classes: Sequence[Sequence[int]] | Sequence[int], rank: int | None = None
) -> AtTokens:
    """Estimate a nuisance from how an embedding moves when a token is swapped for another of its class.

    The PMH papers call this family D5.

    Args:
        embedding: The embedding layer, or its table of shape ``(vocabulary, width)``.
        classes: The ids of tokens that can stand in for each other, such as a program's identifiers, or several such
            lists.
        rank: The number of directions to keep. By default it is chosen at the widest gap between the eigenvalues, up to
            64.

    Returns:
        A nuisance that perturbs the embeddings of those tokens alone.

    Raises:
        PMHError: If ``embedding`` is not a table, if an id lies outside it, or if no class has two tokens.

    Example:
        >>> from_tokens(nn.Embedding(10, 4), classes=[[1, 2, 3], [7, 8]], rank=2).tokens
        tensor([1, 2, 3, 7, 8])
    """
    table = embedding.weight if isinstance(embedding, nn.Embedding) else embedding
    if not isinstance(table, Tensor) or table.ndim != 2:
        raise PMHError("`embedding`: give an nn.Embedding, or its table (vocabulary, width).")
    is_nested = len(classes) > 0 and torch.as_tensor(classes[0]).ndim > 0
    lists = [torch.as_tensor(ids, dtype=torch.int64).unique() for ids in (classes if is_nested else [classes])]
    ids = torch.cat(lists)
    if len(outside := ids[(ids < 0) | (ids >= len(table))]):
        raise PMHError(
            f"`classes`: the id {int(outside[0])} is not among the embedding's {len(table)} tokens. Check the "
            "tokenizer."
        )
    labels = torch.cat([torch.full_like(own, index) for index, own in enumerate(lists)])
    # The difference of two draws from a class has twice its covariance.
    swaps = from_class_scatter((2**0.5 * table.detach()[ids].float(), labels), rank)
    return AtTokens(PerPosition(swaps), ids)


def _scatter(batches: Iterable[tuple[Tensor, Tensor | None]], rank: int | None, keeps_range: bool = False) -> Subspace:
    sketch, residuals = Sketch(rank), Residuals()
    for rows, classes in batches:
        sketch.add(rows[:0])  # refuses another shape
        sketch.add(residuals(rows, classes))
    if not any(sketch.counts):
        raise PMHError(
            "`data`: no two samples can be compared, as there is one sample, or one of each class. Give more samples."
        )
    return principal_subspace(sketch, keeps_range=keeps_range)


def _mask(coordinates: Sequence[int | str] | Tensor, names: Sequence[str] | None, shape: torch.Size) -> Tensor:
    given = [coordinates] if isinstance(coordinates, int | str) else coordinates
    if any(isinstance(name, str) for name in given):
        if names is None or len(names) != shape[-1]:
            raise PMHError(f"`names`: named coordinates need the names of all {shape[-1]} entries, in order.")
        for name in given:
            require_choice("coordinates", name, names)  # type: ignore[arg-type]
        given = [list(names).index(name) for name in given]  # type: ignore[arg-type]
    chosen, mask = torch.as_tensor(given), torch.zeros(shape, dtype=torch.bool)
    try:
        mask = mask | chosen.expand(shape) if chosen.dtype == torch.bool else mask.index_fill(-1, chosen, True)
    except (IndexError, RuntimeError):
        mask = torch.tensor(False)
    if not mask.any():
        raise PMHError(
            f"`coordinates`: they choose nothing, or do not fit samples of shape {tuple(shape)}. Give indices below "
            f"{shape[-1]}, or a boolean mask of that shape."
        )
    return mask
