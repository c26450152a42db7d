import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scipy import stats

from pmh_lightning.report.tables import number

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Interval:
    """A mean over ``count`` seeds and its Student's t interval, which is unbounded for one seed."""

    mean: float
    low: float
    high: float
    count: int

    def __neg__(self) -> "Interval":
        return Interval(-self.mean, -self.high, -self.low, self.count)

    @property
    def half_width(self) -> float:
        """0 for one seed, whose interval cannot be drawn."""
        return self.high - self.mean if self.count > 1 else 0.0

    def as_spread(self) -> str:
        return number(self.mean) + (f" ± {number(self.high - self.mean)}" if self.count > 1 else "")

    def as_change(self) -> str:
        bounds = f" ({number(self.low, '+')} to {number(self.high, '+')})" if self.count > 1 else ""
        return number(self.mean, "+") + bounds


def interval(values: Sequence[float]) -> Interval | None:
    if not values:
        return None
    count, mean = len(values), statistics.fmean(values)
    if count == 1:
        return Interval(mean, -math.inf, math.inf, count)
    half = float(stats.t.ppf((1 + CONFIDENCE) / 2, count - 1)) * statistics.stdev(values) / math.sqrt(count)
    return Interval(mean, mean - half, mean + half, count)


def paired_difference(first: Mapping[int, float], second: Mapping[int, float]) -> Interval | None:
    """``first - second`` seed by seed, which takes out what a seed's weights and data order do to both."""
    return interval([value - second[seed] for seed, value in first.items() if seed in second])
