"""Estimators for domains whose samples are not paired: D1, D4 and environments."""

import heapq
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from pmh_lightning._batches.reading import Rows, as_columns, require_rereadable
from pmh_lightning.errors import PMHError
from pmh_lightning.estimate.groups import Means, Residuals
from pmh_lightning.estimate.rows import FeatureFunction, read, require_same_shape
from pmh_lightning.estimate.sketch import FOLDS, SecondMoment, Sketch
from pmh_lightning.estimate.spectrum import NoDifference, principal_subspace
from pmh_lightning.nuisance import Subspace


def from_domains(
    source: Rows,
    target: Rows,
    rank: int | None = None,
    *,
    by_class: bool = False,
    features: FeatureFunction | None = None,
) -> Subspace:
    """Estimate a nuisance from unpaired samples of two domains: the shift in the mean, and the covariance gained.

    It keeps the top eigenvectors of ΔμΔμᵀ + C_target − C_source, in which the content that both domains share cancels.
    The PMH papers call this family D1.

    Args:
        source: Samples of the training domain, as a tensor of shape ``(samples, ...)``, a Dataset or a DataLoader.
        target: Samples of the deployment domain, in any number and order.
        rank: The number of directions to keep. By default it is chosen at the widest gap between the eigenvalues, up to
            64.
        by_class: Whether to compare class by class, so that a change in the classes' shares is not taken for a
            nuisance. All samples then need labels.
        features: A function of a batch's inputs, such as a ``LayerOutput``. If it is given, its results are used in
            place of the inputs.

    Returns:
        A subspace whose ``basis`` has shape ``(rank, *input shape)``.

    Raises:
        PMHError: If the samples differ in shape or are not finite, if the domains do not differ or share no class, or
            if ``rank`` is more than the data spans.

    Example:
        >>> source = torch.zeros(16, 3)
        >>> from_domains(source, source + torch.tensor([0.0, 2.0, 0.0])).sigma
        tensor([2.])
    """
    return _between_domains({"source": source, "target": target}, rank, by_class, features, source_sign=-1)


def from_domain_gram(
    source: Rows,
    target: Rows,
    rank: int | None = None,
    *,
    by_class: bool = False,
    features: FeatureFunction | None = None,
) -> Subspace:
    """Estimate a nuisance from the differences between every sample of one domain and every sample of another.

    It keeps the top eigenvectors of ΔμΔμᵀ + C_target + C_source. The content does not cancel, so without ``by_class``
    the result takes in the directions that separate the classes. The PMH papers call this family D4.

    Args:
        source: Samples of the training domain, as a tensor of shape ``(samples, ...)``, a Dataset or a DataLoader.
        target: Samples of the deployment domain, in any number and order.
        rank: The number of directions to keep. By default it is chosen at the widest gap between the eigenvalues, up to
            64.
        by_class: Whether to pair only samples of the same class. Both domains then need labels.
        features: A function of a batch's inputs, such as a ``LayerOutput``. If it is given, its results are used in
            place of the inputs.

    Returns:
        A subspace whose ``basis`` has shape ``(rank, *input shape)``.

    Raises:
        PMHError: If the samples differ in shape or are not finite, if the domains do not differ or share no class, or
            if ``rank`` is more than the data spans.

    Example:
        >>> source = torch.zeros(16, 3)
        >>> from_domain_gram(source, source + torch.tensor([0.0, 2.0, 0.0])).sigma
        tensor([2.])
    """
    return _between_domains({"source": source, "target": target}, rank, by_class, features, source_sign=1)


def from_class_moves(
    source: Rows, target: Rows, rank: int | None = None, *, features: FeatureFunction | None = None
) -> Subspace:
    """Estimate a nuisance from how each class moves, which is its mean in ``target`` minus its mean in ``source``.

    Both domains need labels here. ``Estimated("class_moves")`` has the model guess those that ``target`` lacks.

    Args:
        source: Samples of the training domain with their classes, as a pair ``(x, y)`` of tensors, or a Dataset or
            DataLoader that gives both.
        target: Samples of the deployment domain, with their classes. Each class counts by its share of them.
        rank: The number of directions to keep. By default it keeps one for each class, up to 64.
        features: A function of a batch's inputs, such as a ``LayerOutput``. If it is given, its results are used in
            place of the inputs.

    Returns:
        The subspace that the classes move in.

    Raises:
        PMHError: If no class is in both domains, or if none moves.

    Example:
        >>> x, y = torch.zeros(8, 3), torch.arange(8) % 2
        >>> from_class_moves((x, y), (x + torch.tensor([0.0, 2.0, 0.0]), y)).sigma
        tensor([2.])
    """
    sketch = Sketch(rank)
    means = _means({"source": source, "target": target}, sketch, True, features)
    counts = {label: means.count("target", label) for label in _shared(means, by_class=True)}

    def moment_of(folds: Sequence[int]) -> SecondMoment:
        ends = {c: (means.mean("source", c, folds), means.mean("target", c, folds)) for c in counts}
        moves = [
            SecondMoment.of((after - before)[None], counts[c] / sum(counts.values()))
            for c, (before, after) in ends.items()
            if before is not None and after is not None
        ]
        return sketch.moment(folds, 0, moves)

    samples = sum(counts.values())
    return principal_subspace(sketch, moment_of, samples=samples, most_directions=2 * samples + 2, keeps_range=True)


def from_environments(
    environments: Sequence[Rows] | Rows,
    rank: int | None = None,
    *,
    key: str | int | None = None,
    by_class: bool = False,
    features: FeatureFunction | None = None,
) -> Subspace:
    """Estimate a nuisance from how the mean differs between environments, such as hospitals, cameras or speakers.

    Args:
        environments: A list with the samples of each environment or, with ``key``, all their samples together.
        rank: The number of directions to keep. By default it is chosen at the widest gap between the eigenvalues, up to
            64.
        key: The index or name under which a batch holds each sample's environment.
        by_class: Whether to compare class by class, so that a change in the classes' shares is not taken for a
            nuisance. All samples then need labels.
        features: A function of a batch's inputs, such as a ``LayerOutput``. If it is given, its results are used in
            place of the inputs.

    Returns:
        A subspace whose ``basis`` has shape ``(rank, *input shape)``, from the covariance of the environments' means.

    Raises:
        PMHError: If there is only one environment, if the means do not differ, or if ``rank`` is more than they span.

    Example:
        >>> sites = [torch.zeros(8, 3) + torch.tensor([0.0, offset, 0.0]) for offset in (0, 1, 2)]
        >>> from_environments(sites).basis.abs()
        tensor([[0., 1., 0.]])
    """
    if key is None and (not isinstance(environments, list | tuple) or as_columns("environments", environments)):
        raise PMHError(
            "`environments`: give a list with the samples of each environment, or a `key` that says where a batch "
            "holds each sample's environment."
        )
    sources = (
        {"environments": environments}
        if key is not None
        else {f"environments[{i}]": rows for i, rows in enumerate(environments)}
    )
    sketch = Sketch(rank)
    means = _means(sources, sketch, by_class, features, key)
    cells = [means.count(group, label) for label, groups in _shared(means, by_class).items() for group in groups]
    return principal_subspace(
        sketch,
        lambda folds: sketch.moment(folds, 0, means.between_groups(folds, unbiased=True)),
        samples=sum(cells) - max(cells),
        most_directions=sum(cells),
    )


def _between_domains(
    domains: Mapping[str, Rows], rank: int | None, by_class: bool, features: FeatureFunction | None, source_sign: int
) -> Subspace:
    for name, rows in domains.items():
        require_rereadable(name, rows)
    sketch = Sketch(rank)
    means = _means(domains, sketch, by_class, features)
    shared = _shared(means, by_class)
    counts = {name: sum(means.count(name, label) for label in shared) for name in domains}
    is_difference = source_sign < 0

    def residuals(name: str, sign: int) -> Iterator[tuple[float, Tensor, float]]:
        of, seen = Residuals(), 0
        weight = sign / max(counts[name] - is_difference * len(shared), 1)
        for batch in read(name, domains[name], features):
            classes = batch.classes() if by_class else torch.zeros(len(batch.values), dtype=torch.int64)
            kept = torch.isin(classes, torch.tensor(list(shared)))
            seen += int(kept.sum())
            yield seen / counts[name], of(batch.values[kept], classes[kept]), weight

    # In step with each other, so that what they share cancels before the sketch has to choose what to keep.
    for _, rows, weight in heapq.merge(residuals("source", source_sign), residuals("target", 1), key=lambda r: r[0]):
        sketch.add(rows, weight)

    def moment_of(folds: Sequence[int]) -> SecondMoment:
        # The covariance of two means is half the outer product of their difference.
        shift = [part.scaled(2) for part in means.between_groups(folds, unbiased=is_difference)]
        return sketch.moment(folds, FOLDS / len(folds), shift)

    def move_alone(folds: Sequence[int]) -> SecondMoment:
        return sketch.moment(folds, 0, [part.scaled(2) for part in means.between_groups(folds, unbiased=False)])

    most = sum(counts.values()) - len(shared)
    try:
        return principal_subspace(sketch, moment_of, samples=min(counts.values()), most_directions=most)
    except NoDifference:  # nothing is beyond chance, so all that is left is the faint move of the mean
        return principal_subspace(sketch, move_alone, samples=min(counts.values()), most_directions=most)


def _means(
    sources: Mapping[str, Rows],
    sketch: Sketch,
    by_class: bool,
    features: FeatureFunction | None,
    key: str | int | None = None,
) -> Means:
    """Also shows ``sketch`` the samples' shape."""
    means, first = Means(), None
    for name, rows in sources.items():
        for batch in read(name, rows, features):
            if first is None:
                first = name
                sketch.add(batch.values[:0])
            require_same_shape(first, sketch.shape, batch)
            classes = batch.classes() if by_class else None
            if key is None:
                means.add(batch.values, name, classes)
                continue
            groups = batch.classes(key)
            for group in groups.unique().tolist():
                own = groups == group
                means.add(batch.values[own], group, None if classes is None else classes[own])
    return means


def _shared(means: Means, by_class: bool) -> dict[int, list[object]]:
    shared: dict[int, list[object]] = {
        c: list(groups) for c, groups in means.groups_by_class().items() if len(groups) > 1
    }
    if not shared:
        problem = "No class is in two domains" if by_class else "There is only one environment"
        raise PMHError(
            f"{problem}, so there is nothing to compare. Give samples of two or more, with the same class numbers."
        )
    return shared
