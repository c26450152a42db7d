"""From a second moment to a subspace: its rank, its eigengap, and how it holds up on other samples."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pmh_lightning.errors import PMHError
from pmh_lightning.estimate.sketch import FOLDS, MOST_CHOSEN_RANK, SecondMoment, Sketch
from pmh_lightning.nuisance.subspace import Evidence, Subspace

#: Eigenvalues this far below the largest are single-precision rounding, and count as zero.
ROUNDING = 1e-10

_HALVES = (((0, 1), (2, 3)), ((0, 2), (1, 3)), ((0, 3), (1, 2)))
EIGENVALUES_BEYOND_RANK = 32
#: What lies beyond such a gap is noise, even if it ends in zeros, as it does where some coordinates never change.
_GAP_TO_NOISE = 1000
#: A direction holds up if other samples have this many times the energy along it that any leftover direction has.
_ABOVE_CHANCE = 2.0

MomentOf = Callable[[Sequence[int]], SecondMoment]


@dataclass(frozen=True)
class _Trial:
    """The directions that one half of the samples gives, strongest first, tried on the other half."""

    #: The other half's, along each direction.
    energy: Tensor
    #: The other half's, in all.
    trace: float
    #: The squared cosines between the halves' directions.
    overlap: Tensor


class NoDifference(PMHError):
    """The differences have no direction at all."""


class TooFewDirections(PMHError):
    found: int


def principal_subspace(
    sketch: Sketch,
    moment_of: MomentOf | None = None,
    *,
    samples: int | None = None,
    most_directions: int | None = None,
    keeps_range: bool = False,
    are_paired: bool = False,
    relabelled: float | None = None,
) -> Subspace:
    """The top eigenvectors, with σ the root of each eigenvalue.

    Unless a rank is given, they go down to the spectrum's widest gap.

    Args:
        sketch: The differences.
        moment_of: The moment that some of the folds give. By default, the mean over their samples.
        samples: How many independent units there were. By default, samples.
        most_directions: How many directions that many samples could have spanned.
        keeps_range: Choose every direction that is not zero, however faint, if there are few enough.
        are_paired: Whether each difference is between two views of one thing, and so holds nothing but the nuisance.
            Directions beyond the gap are then kept while they hold up on other samples. Between unpaired domains such
            directions hold content, and keeping them lowered the accuracy.
        relabelled: The share of pairs whose two labels differ, if both sides had classes.
    """
    moment_of, rows = moment_of or sketch.mean, sum(sketch.counts)
    whole = moment_of(range(FOLDS))
    found, width = _positive(whole), sketch.shape.numel()
    if found == 0:
        raise NoDifference(
            "Every difference is zero, so there is no nuisance to estimate. Check that the two sides are not the same."
        )
    if sketch.rank is not None and sketch.rank > found:
        error = TooFewDirections(
            f"`rank`: got {sketch.rank}, but the differences span {found} directions. Give at most {found}."
        )
        error.found = found
        raise error
    most_directions = rows if most_directions is None else most_directions
    gaps = _gaps(whole.weights, found, ends_in_zero=found < min(most_directions, sketch.carried) or found == width)
    at_gap = sketch.rank or _rank_at_widest_gap(gaps, width, most_directions, keeps_range)
    is_open = are_paired and sketch.rank is None and gaps[at_gap - 1] < _GAP_TO_NOISE
    most = max(min(found, MOST_CHOSEN_RANK, width - 1), at_gap) if is_open else at_gap
    basis = whole.rows[:most].unflatten(1, sketch.shape).to(sketch.dtype, copy=True)
    eigenvalues = whole.weights[:found]
    del whole
    trials = [trial for a, b in _HALVES for trial in _tried_on_each_other(moment_of(a), moment_of(b), most)]
    rank = max(min(_rank_that_holds_up(trials, width), most), at_gap)
    evidence = Evidence(
        eigenvalues[: rank + EIGENVALUES_BEYOND_RANK].tolist(),
        rows if samples is None else samples,
        *_stability_and_coverage(trials, rank, width),
        relabelled,
    )
    kept = basis if rank == most else basis[:rank].clone()
    return Subspace(kept, eigenvalues[:rank].sqrt(), eigengap=gaps[rank - 1], evidence=evidence)


def _positive(moment: SecondMoment) -> int:
    return int((moment.weights > ROUNDING * moment.weights.abs().max()).sum()) if len(moment.weights) else 0


def _gaps(values: Tensor, found: int, ends_in_zero: bool) -> list[float]:
    """λᵣ / λᵣ₊₁ for each rank r. A spectrum that ends only because the samples ran out has shown no gap there."""
    # A moment that is a difference has negative eigenvalues, whose size is that of its sampling noise.
    negative = -values[values < -ROUNDING * values.abs().max()]
    floor = float(negative.median()) if len(negative) else 0.0
    kept = values[:found].tolist()
    following = [*kept[1:], 0.0 if ends_in_zero or floor else kept[-1]]
    return [max(a / b, 1) if (b := max(after, floor)) else math.inf for a, after in zip(kept, following, strict=True)]


def _rank_at_widest_gap(gaps: list[float], width: int, rows: int, keeps_range: bool) -> int:
    has_exact_range = gaps[-1] == math.inf and len(gaps) < width and len(gaps) <= MOST_CHOSEN_RANK
    if has_exact_range and (keeps_range or max(gaps[:-1], default=1) < _GAP_TO_NOISE):
        return len(gaps)
    # Sampling alone opens wide gaps at the low end of a spectrum that has few samples for its directions.
    candidates = gaps[: max(min(MOST_CHOSEN_RANK, rows // 2, width - 1, len(gaps) - has_exact_range), 1)]
    return candidates.index(max(candidates)) + 1


def _tried_on_each_other(first: SecondMoment, second: SecondMoment, most: int) -> list[_Trial]:
    bases = [half.rows[: _positive(half)] for half in (first, second)]
    overlap = (bases[0][:most] @ bases[1][:most].T).square()
    return [
        _Trial(other.along(basis), other.trace, overlap) for basis, other in zip(bases, (second, first), strict=True)
    ]


def _rank_that_holds_up(trials: Sequence[_Trial], width: int) -> int:
    """The rank up to which directions cover more of the held-out samples than chance would, by a vote of the trials."""
    if not (count := min(width - 1, MOST_CHOSEN_RANK, *(len(trial.energy) for trial in trials))):
        return 0
    energy = torch.stack([trial.energy[:count] for trial in trials])
    left = torch.tensor([trial.trace for trial in trials], dtype=energy.dtype)[:, None] - energy.cumsum(dim=1)
    chance = left.clamp_min(0) / (width - torch.arange(1, count + 1))
    lead = torch.where(energy > _ABOVE_CHANCE * chance, 1, -1).sum(dim=0).cumsum(dim=0)
    rank = int(lead.argmax()) + 1 if lead.max() > 0 else 0
    # If half of the samples ran out before their directions stopped holding up, then all of the samples have more to
    # give.
    return MOST_CHOSEN_RANK if rank == count > 1 else rank


def _stability_and_coverage(trials: Sequence[_Trial], rank: int, width: int) -> tuple[float | None, float | None]:
    """The mean squared cosine between the halves' subspaces above chance, and the share of held-out energy in them."""
    chance, overlap = rank / width, statistics.fmean(float(t.overlap[:rank, :rank].sum()) / rank for t in trials)
    covered = sum(float(trial.energy[:rank].sum()) for trial in trials)
    # The trace of a difference can be less than the energy that some directions gained.
    total = sum(max([trial.trace, 0.0, *trial.energy.cumsum(0).tolist()]) for trial in trials)
    return _share((overlap - chance) / (1 - chance) if chance < 1 else overlap), _share(
        covered / total
    ) if total else None


def _share(value: float) -> float:
    return min(max(value, 0.0), 1.0)
