"""From a second moment to a subspace: its rank, its eigengap, and how it holds up on other rows."""

import math
import statistics
from collections.abc import Callable, Sequence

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

MomentOf = Callable[[Sequence[int]], SecondMoment]


class TooFewDirections(PMHError):
    found: int


def principal_subspace(
    sketch: Sketch,
    moment_of: MomentOf | None = None,
    *,
    samples: int | None = None,
    most_directions: int | None = None,
    keeps_range: bool = False,
    relabelled: float | None = None,
) -> Subspace:
    """The top eigenvectors, with σ the root of each eigenvalue.

    Args:
        sketch: The differences.
        moment_of: The moment that some of the folds give. By default, the mean over their rows.
        samples: How many independent units there were. By default, rows.
        most_directions: How many directions that many rows could have spanned.
        keeps_range: Choose every direction that is not zero, however faint, if there are few enough.
        relabelled: See ``Evidence``.
    """
    moment_of, rows = moment_of or sketch.mean, sum(sketch.counts)
    whole = moment_of(range(FOLDS))
    found, width = _positive(whole), sketch.shape.numel()
    if found == 0:
        raise PMHError("Every difference is zero, so there is no nuisance to estimate. Are the two sides the same?")
    if sketch.rank is not None and sketch.rank > found:
        error = TooFewDirections(
            f"rank: got {sketch.rank}, but the differences span {found} directions. Give at most {found}."
        )
        error.found = found
        raise error
    most_directions = rows if most_directions is None else most_directions
    gaps = _gaps(whole.weights, found, ends_in_zero=found < min(most_directions, sketch.carried) or found == width)
    rank = sketch.rank or _rank_at_widest_gap(gaps, width, most_directions, keeps_range)
    basis = whole.rows[:rank].unflatten(1, sketch.shape).to(sketch.dtype, copy=True)
    eigenvalues = whole.weights[:found]
    del whole
    evidence = Evidence(
        eigenvalues[: rank + EIGENVALUES_BEYOND_RANK].tolist(),
        rows if samples is None else samples,
        *_across_halves(moment_of, rank, width),
        relabelled,
    )
    return Subspace(basis, eigenvalues[:rank].sqrt(), eigengap=gaps[rank - 1], evidence=evidence)


def _positive(moment: SecondMoment) -> int:
    return int((moment.weights > ROUNDING * moment.weights.abs().max()).sum()) if len(moment.weights) else 0


def _gaps(values: Tensor, found: int, ends_in_zero: bool) -> list[float]:
    """λᵣ / λᵣ₊₁ for each rank r. A spectrum that ends only because the rows ran out has shown no gap there."""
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
    # Sampling alone opens wide gaps at the low end of a spectrum that has few rows for its directions.
    candidates = gaps[: max(min(MOST_CHOSEN_RANK, rows // 2, width - 1, len(gaps) - has_exact_range), 1)]
    return candidates.index(max(candidates)) + 1


def _across_halves(moment_of: MomentOf, rank: int, width: int) -> tuple[float | None, float | None]:
    """Stability and coverage, over the three ways to halve the folds."""
    overlaps, covered, total = zip(*(_compared(moment_of(a), moment_of(b), rank) for a, b in _HALVES), strict=True)
    chance = rank / width
    stability = (statistics.fmean(overlaps) - chance) / (1 - chance) if chance < 1 else statistics.fmean(overlaps)
    return _share(stability), _share(sum(covered) / sum(total)) if sum(total) > 0 else None


def _compared(first: SecondMoment, second: SecondMoment, rank: int) -> tuple[float, float, float]:
    """The mean squared cosine between their subspaces, the energy of each in the other's, and their whole energy."""
    bases, covered, total = [half.rows[: _positive(half)] for half in (first, second)], 0.0, 0.0
    for basis, held_out in zip(bases, (second, first), strict=True):
        energy = held_out.along(basis)
        covered += float(energy[:rank].sum())
        # The trace of a difference can be less than the energy that some directions gained.
        total += max([held_out.trace, 0.0, *energy.cumsum(0).tolist()])
    return float((bases[0][:rank] @ bases[1][:rank].T).square().sum()) / rank, covered, total


def _share(value: float) -> float:
    return min(max(value, 0.0), 1.0)
