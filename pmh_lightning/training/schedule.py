"""When the penalty starts, how it grows, and which batches it takes."""

import math
from dataclasses import dataclass

from pmh_lightning.errors import PMHError, require_number
from pmh_lightning.penalty import cosine_ramp

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_LONGEST_DEFAULT_RAMP = 2000


@dataclass(frozen=True)
class Progress:
    """How many batches and epochs have gone before, which is the same on every rank."""

    batches: int
    epochs: int

    def rounded(self, expected: float) -> int:
        """``expected`` samples, rounded up or down in turn so that the mean is right: 0.25 is 1 on every fourth batch.

        The turn moves on each epoch, or unshuffled data would always have the same batches perturbed.
        """
        before = self.batches * expected - self.epochs * _GOLDEN_RATIO
        return math.ceil(round(before + expected, 6)) - math.ceil(round(before, 6))


class Schedule:
    """``warmup`` and ``ramp``: a float is a share of training, an int is steps."""

    def __init__(self, warmup: int | float, ramp: int | float | None) -> None:
        self._given = {"warmup": warmup} | ({} if ramp is None else {"ramp": ramp})
        for name, value in self._given.items():
            require_number(name, value)
            if isinstance(value, float) and value > 1:
                raise PMHError(
                    f"`{name}`: a float is a share of training, so it can be at most 1. For a number of training "
                    f"steps, write {int(value)}."
                )
        #: Fixed when training first starts, so that a run that is resumed with more epochs keeps its schedule.
        self.total_steps: int | None = None

    def start(self, total: int | None, *, is_trial: bool) -> None:
        if self.total_steps is None:
            self.total_steps = total
        for name, value in self._given.items():
            if isinstance(value, float) and value and self.total_steps is None:
                raise PMHError(
                    f"`{name}={value}` is a share of training, but this run's length is unknown. Give a number of "
                    f"steps, such as `{name}=500`, or the run's length, as the Trainer's `max_steps` does."
                )
        if total and not is_trial and self._steps("warmup") >= total:
            raise PMHError(
                f"`warmup`: {self._steps('warmup')} steps cover all {total} steps of training, so nothing would ever "
                "be perturbed. Shorten it."
            )

    def factor(self, step: int) -> float | None:
        """The share of the peak weight at ``step``; None during the warm-up."""
        warmup = self._steps("warmup")
        return None if step < warmup else cosine_ramp(step, warmup, self._steps("ramp"))

    def _steps(self, name: str) -> int:
        if name not in self._given:
            # The limit is for runs whose length is unknown, or is only an upper bound for early stopping.
            return (
                _LONGEST_DEFAULT_RAMP if self.total_steps is None else min(self.total_steps // 2, _LONGEST_DEFAULT_RAMP)
            )
        value = self._given[name]
        return round(value * (self.total_steps or 0)) if isinstance(value, float) else value
