"""How long a study will take, from each arm's first steps."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

#: The first is not timed, as it finds the encoder. Of the other four, one is perturbed where batches are taken whole.
TIMED_STEPS = 5


@dataclass(frozen=True)
class Pace:
    """Of one arm, in seconds. ``batches`` is infinite if training ends by the clock or by early stopping alone."""

    until_first_step: float
    per_batch: float
    batches: float

    @property
    def per_run(self) -> float:
        return self.until_first_step + self.per_batch * self.batches


def expected_time(paces: Mapping[str, Pace], runs: Mapping[str, int], side_by_side: int | None) -> str:
    """``runs`` is by arm. ``side_by_side`` is None where a scheduler decides."""
    counted = [(paces[arm], count) for arm, count in runs.items() if count and arm in paces]
    if not counted:
        return ""
    total, longest = sum(pace.per_run * n for pace, n in counted), max(pace.per_run for pace, _ in counted)
    count = sum(runs.values())
    if not math.isfinite(total):
        step = max(pace.per_batch for pace, _ in counted)
        return f"There are {count} runs of unknown length, at up to {step:.2g} s a training step."
    if side_by_side is None:
        return f"Expected time at this machine's pace: {_in_words(total)} in all, up to {_in_words(longest)} a run."
    wall = max(total / side_by_side, longest)
    return f"Expected time: about {_in_words(wall)} to train {count} runs, plus their validation and scoring."


def _in_words(seconds: float) -> str:
    """
    >>> [_in_words(seconds) for seconds in (0.2, 45, 400, 9000)]
    ['1 s', '45 s', '7 min', '2.5 h']
    """
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
