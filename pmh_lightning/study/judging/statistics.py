import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scipy import stats

from pmh_lightning.report.tables import number

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Interval:
    """A mean over seeds, with its 95% confidence interval.

    The interval is unbounded if nothing shows how far off the mean could be, as with a single seed.

    Attributes:
        mean: The mean of the values.
        low: The lower end of the interval, which may be minus infinity.
        high: The upper end of the interval, which may be infinity.
        count: The number of values behind the mean.

    Example:
        >>> Interval(mean=0.75, low=0.5, high=1.0, count=5).as_spread()
        '0.750 ± 0.250'
    """

    mean: float
    low: float
    high: float
    count: int

    def __neg__(self) -> "Interval":
        return Interval(-self.mean, -self.high, -self.low, self.count)

    @property
    def half_width(self) -> float:
        """The distance from the mean to either end, or 0 if the interval is unbounded and so cannot be drawn."""
        return self.high - self.mean if self.is_bounded else 0.0

    @property
    def is_bounded(self) -> bool:
        """Whether the interval has finite ends."""
        return math.isfinite(self.high)

    def as_spread(self) -> str:
        """Format the interval as a level, such as a score.

        Returns:
            The text "mean ± half width", or the mean alone if the interval is unbounded.
        """
        return number(self.mean) + (f" ± {number(self.high - self.mean)}" if self.is_bounded else "")

    def as_change(self) -> str:
        """Format the interval as a difference, with signs.

        Returns:
            The text "+mean (+low to +high)", or the mean alone if the interval is unbounded.
        """
        bounds = f" ({number(self.low, '+')} to {number(self.high, '+')})" if self.is_bounded else ""
        return number(self.mean, "+") + bounds


def interval(
    values: Sequence[float], row_error: float | None = None, has_seeds: bool = True, folds: int | None = None
) -> Interval | None:
    """Student's t interval over the seeds, widened by the standard error that comes from the choice of samples.

    The two add as independent errors, with Satterthwaite's degrees of freedom. Where the values are of ``folds``, which
    share most of their training samples, their variance gets Nadeau and Bengio's correction (2003).
    """
    if not values:
        return None
    count, mean = len(values), statistics.fmean(values)
    if count == 1 and (has_seeds or row_error is None):
        return Interval(mean, -math.inf, math.inf, count)
    of_seeds = statistics.variance(values) * (1 / count + (1 / (folds - 1) if folds else 0)) if count > 1 else 0.0
    variance = of_seeds + (row_error or 0.0) ** 2
    freedom = (count - 1) * (variance / of_seeds) ** 2 if of_seeds > 1e-12 * variance else math.inf
    half = float(stats.t.ppf((1 + CONFIDENCE) / 2, freedom)) * math.sqrt(variance)
    return Interval(mean, mean - half, mean + half, count)


def paired_difference(
    first: Mapping[int, float], second: Mapping[int, float], row_error: float | None = None, folds: int | None = None
) -> Interval | None:
    """``first - second`` seed by seed, which takes out what a seed's weights and data order do to both."""
    return interval([value - second[seed] for seed, value in first.items() if seed in second], row_error, folds=folds)
