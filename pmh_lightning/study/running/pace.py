"""How long a study will take, from each arm's first steps and one batch of each evaluation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning.pytorch.utilities import CombinedLoader

#: The first is not timed, as it finds the encoder. Of the other four, one is perturbed where batches are taken whole.
TIMED_STEPS = 5
#: A pass without gradient, as a share of a plain training step.
_FORWARD_SHARE = 1 / 3


@dataclass(frozen=True)
class Pace:
    """Of one arm, in seconds. ``batches`` is infinite if training ends by the clock or by early stopping alone."""

    until_first_step: float
    per_batch: float
    batches: float
    #: Those of all the validations during training.
    validation_batches: float = 0

    @property
    def per_run(self) -> float:
        return self.until_first_step + self.per_batch * self.batches


@dataclass
class ScoringWork:
    """What scoring one run takes: the ``seconds`` of the first batches, and the passes over ``further_batches``."""

    seconds: float = 0.0
    further_batches: float = 0.0


def batches_in(loaders: Any, limit: int | float | None) -> float:
    """Under one of the Trainer's limits. A stream counts as one batch."""
    lengths = [len(one) if hasattr(one, "__len__") else 1 for one in CombinedLoader(loaders or []).flattened]
    return sum(min(n, limit) if isinstance(limit, int) else n * (1 if limit is None else limit) for n in lengths)


def expected_time(
    paces: Mapping[str, Pace], runs: Mapping[str, int], side_by_side: int | None, scoring: ScoringWork | None = None
) -> str:
    """``runs`` is by arm. ``side_by_side`` is None where a scheduler decides."""
    counted = [(paces[arm], count) for arm, count in runs.items() if count and arm in paces]
    if not counted:
        return ""
    scoring, per_pass = scoring or ScoringWork(), _FORWARD_SHARE * min(pace.per_batch for pace in paces.values())
    each = [
        (pace.per_run + scoring.seconds + per_pass * (pace.validation_batches + scoring.further_batches), count)
        for pace, count in counted
    ]
    total, longest = sum(seconds * count for seconds, count in each), max(seconds for seconds, _ in each)
    count = sum(runs.values())
    if not math.isfinite(total):
        step = max(pace.per_batch for pace, _ in counted)
        return f"There are {count} runs of unknown length, at up to {step:.2g} s a training step."
    if side_by_side is None:
        return f"Expected time at this machine's pace: {_in_words(total)} in all, up to {_in_words(longest)} a run."
    wall = max(total / side_by_side, longest)
    return f"Expected time: about {_in_words(wall)} to train and score {count} runs."


def _in_words(seconds: float) -> str:
    """
    >>> [_in_words(seconds) for seconds in (0.2, 45, 400, 9000)]
    ['1 s', '45 s', '7 min', '2.5 h']
    """
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
