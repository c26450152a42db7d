"""What a study searches, and what the search found."""

from collections.abc import Sequence
from dataclasses import dataclass

from pmh_lightning.errors import PMHError, require_count, require_number

#: Settings by name. One that is left out stays as the user gave it.
Values = dict[str, float]


@dataclass(frozen=True)
class Tuning:
    """A search for each arm's settings before its runs, judged by the shifted score on validation data.

    Each range is a pair ``(lowest, highest)``. Set it to None to leave that setting as it was given.

    Args:
        trials: The number of settings that each arm tries. The first is the one that was given.
        seeds: The number of runs that each trial is the mean of. They have other seeds than the study's own runs.
        clean_limit: The most clean score that a setting may lose against plain training. By default it is the study's
            margin.
        weight: The range of the penalty's weight. For a baseline, it is a range of factors on its own weight.
        sigma: The range of the factor that the nuisance's size is multiplied by.
        fraction: The range of the share of samples that are perturbed.
        rank: The range of the number of directions in the nuisance's subspace.
        score: The name under which ``validation_step`` logs the score. By default it follows from the name of the test
            score.

    Raises:
        PMHError: If there are fewer than two trials, if a range is not a pair of positive numbers in order, or if every
            range is None.

    Example:
        >>> Tuning(trials=8, sigma=None, rank=None).ranges
        {'weight': (0.1, 30.0), 'fraction': (0.125, 1.0)}
    """

    trials: int = 16
    seeds: int = 1
    clean_limit: float | None = None
    weight: tuple[float, float] | None = (0.1, 30.0)
    sigma: tuple[float, float] | None = (0.5, 4.0)
    fraction: tuple[float, float] | None = (0.125, 1.0)
    rank: tuple[int, int] | None = (1, 64)
    score: str | None = None

    def __post_init__(self) -> None:
        require_count("tune.trials", self.trials, least=2)
        require_count("tune.seeds", self.seeds)
        if self.clean_limit is not None:
            require_number("tune.clean_limit", self.clean_limit)
        for name, ends in self.ranges.items():
            if not isinstance(ends, Sequence) or len(ends) != 2:
                raise PMHError(f"`tune.{name}`: got {ends!r}. Give the lowest and the highest value, or None.")
            for end in ends:
                require_number(f"tune.{name}", end, positive=True, at_most=1 if name == "fraction" else float("inf"))
            if ends[0] > ends[1] or (name == "rank" and not all(isinstance(end, int) for end in ends)):
                whole = ", as whole numbers" if name == "rank" else ""
                raise PMHError(f"`tune.{name}`: got {list(ends)}. Give the lowest value and then the highest{whole}.")
        if not self.ranges:
            raise PMHError("`tune`: every range is None, so there is nothing to search. Give one, or leave `tune` out.")

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The ranges that are searched, by the name of their setting."""
        given = {"weight": self.weight, "sigma": self.sigma, "fraction": self.fraction, "rank": self.rank}
        return {name: ends for name, ends in given.items() if ends is not None}


@dataclass(frozen=True)
class Trial:
    """One setting that a study's search tried, with its scores on validation data.

    Attributes:
        arm: The name of the arm.
        values: The settings that differed from the given ones, by name.
        clean: The score on clean data, or None if the trial failed.
        shifted: The score under the shift, or None if the trial failed.
        problem: The reason why the trial failed, if it did.
    """

    arm: str
    values: Values
    clean: float | None
    shifted: float | None
    problem: str | None = None


@dataclass(frozen=True)
class Rule:
    """Which of several pairs of a clean and a shifted score is the best."""

    higher_is_better: bool
    #: Plain training's clean score, and how much of it may be lost. Without either, any loss is allowed.
    reference: float | None
    limit: float | None

    def excess(self, trial: Trial) -> float:
        """The clean score lost beyond the limit, which is 0 within it."""
        if self.reference is None or self.limit is None or trial.clean is None:
            return 0.0
        return max(round(self.gain(self.reference) - self.gain(trial.clean) - self.limit, 7), 0.0)

    def gain(self, score: float) -> float:
        return score if self.higher_is_better else -score

    def best(self, trials: Sequence[Trial]) -> Trial | None:
        """Within the limit, or else the nearest to it. Ties go to the better clean score, and then to the first."""
        scored = [(t, t.shifted, t.clean) for t in trials if t.shifted is not None and t.clean is not None]
        best = min(scored, key=lambda s: (self.excess(s[0]), -self.gain(s[1]), -self.gain(s[2])), default=None)
        return best and best[0]
