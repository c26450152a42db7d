"""The outcome of a comparison of adapters: its file, and its table."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from pmh_lightning._storage.files import read_json, write_json
from pmh_lightning.adapters.adapter import Adapter
from pmh_lightning.study.judging.statistics import Interval, interval, paired_difference

NO_ADAPTER = "none"

_FORMAT = 1
_SHARE_TO_WIN_BACK = 2 / 3
_CLEAN_COST_ALLOWED = 0.01
#: An augmentation that costs less leaves too little for a share of it to mean anything.
_LEAST_COST = 0.01
_PERCENTAGES = ("clean", "augmented", "won_back", "head_clean", "head_augmented")
_TABLES = (_PERCENTAGES, ("distortion", "rigid_residual", "sliced_wasserstein", "scale", "drift"))


@dataclass
class Comparison:
    """The result of ``compare``: the scores of each kind of adapter on test data, seed by seed.

    Print it for the tables.

    Attributes:
        runs: A dict for each method and seed. Its ``metrics`` hold the linear probe's ``clean`` and ``augmented``
            accuracy, the share of the accuracy lost to the augmentation that is ``won_back``, and the fields of
            ``Damage``.
        trials: A dict for each method and each setting that was tried, with the validation accuracies and whether it
            was chosen.
        setup: The sizes of the data, and the settings that all methods share.
        adapters: Each method's adapter from the first seed. ``save`` does not write them.

    Example:
        >>> runs = [{"method": "linear", "seed": seed, "metrics": {"clean": 0.9}} for seed in (0, 1)]
        >>> Comparison(runs, trials=[], setup={}).values("clean")
        {'linear': {0: 0.9, 1: 0.9}}
    """

    runs: list[dict[str, Any]]
    trials: list[dict[str, Any]]
    setup: dict[str, Any]
    adapters: dict[str, Adapter] = field(default_factory=dict, compare=False, repr=False)

    def values(self, metric: str) -> dict[str, dict[int, float]]:
        """Collect one metric from every run.

        Args:
            metric: The metric's name, such as ``"clean"``, ``"augmented"`` or ``"drift"``.

        Returns:
            The values by method, and then by seed. Runs without the metric are left out.
        """
        found: dict[str, dict[int, float]] = {run["method"]: {} for run in self.runs}
        for run in self.runs:
            if run["metrics"].get(metric) is not None:
                found[run["method"]][run["seed"]] = run["metrics"][metric]
        return found

    def means(self, metric: str) -> dict[str, Interval | None]:
        """Average one metric over the seeds.

        Args:
            metric: The metric's name, such as ``"clean"``, ``"augmented"`` or ``"drift"``.

        Returns:
            Each method's mean with its 95% interval, or None for a method without the metric.
        """
        return {method: interval(list(by_seed.values())) for method, by_seed in self.values(metric).items()}

    @property
    def meets_target(self) -> dict[str, bool | None]:
        """Whether each method wins back two thirds of the lost accuracy, for at most a point of clean accuracy.

        The values are None if the augmentation costs less than a point, since there is then nothing to win back.
        """
        clean, verdicts = self.values("clean"), {}
        for method, won in self.means("won_back").items():
            if method != NO_ADAPTER and (change := paired_difference(clean[method], clean[NO_ADAPTER])):
                is_cheap = round(change.mean, 9) >= -_CLEAN_COST_ALLOWED
                verdicts[method] = None if won is None else is_cheap and round(won.mean - _SHARE_TO_WIN_BACK, 9) >= 0
        return verdicts

    def save(self, path: str | Path) -> None:
        """Write the comparison, without its adapters, to a JSON file.

        Args:
            path: The file to write.
        """
        content = {"format": _FORMAT, "setup": self.setup, "meets_target": self.meets_target}
        content |= {"runs": self.runs, "trials": self.trials}
        write_json(Path(path).expanduser(), content)

    @staticmethod
    def load(path: str | Path) -> "Comparison":
        """Read a comparison from a file that ``save`` wrote.

        Args:
            path: The file to read.

        Returns:
            The comparison, without its adapters.

        Raises:
            PMHError: If the file cannot be read or holds no comparison.
        """

        def build(content: dict[str, Any]) -> Comparison:
            return Comparison(content["runs"], content["trials"], content["setup"])

        return read_json(
            Path(path).expanduser(),
            _FORMAT,
            "a comparison of adapters",
            build,
            "Give a file that `Comparison.save` wrote.",
        )

    def __str__(self) -> str:
        console = Console(width=120, color_system=None, markup=False, highlight=False)
        with console.capture() as captured:
            console.print(*map(self._table, _TABLES))
            console.print(
                "Means over seeds on test data, with 95% intervals. The probe is retrained, but not the head."
            )
            console.print(self._verdict())
        return "\n".join(line.rstrip() for line in captured.get().splitlines())

    def _table(self, metrics: tuple[str, ...]) -> Table:
        table = Table("adapter", box=box.SIMPLE_HEAD, pad_edge=False)
        for metric in metrics:
            table.add_column(metric.replace("_", " ") + (", %" if metric in _PERCENTAGES else ""), justify="right")
        means = {metric: self.means(metric) for metric in metrics}
        for method in means[metrics[0]]:
            table.add_row(method, *(_cell(means[metric][method], metric in _PERCENTAGES) for metric in metrics))
        return table

    def _verdict(self) -> str:
        if None in self.meets_target.values():
            return "The augmentation costs less than a point of accuracy, so there is nothing to win back."
        met = ", ".join(method for method, meets in self.meets_target.items() if meets)
        target = "The target, two thirds of the lost accuracy for at most a point of clean accuracy,"
        return f"{target} is met by {met}." if met else f"{target} is missed by every adapter."


def add_share_won_back(runs: list[dict[str, Any]]) -> None:
    """(augmented − augmented without an adapter) / (clean − augmented, both without one), seed by seed."""
    without = {run["seed"]: run["metrics"] for run in runs if run["method"] == NO_ADAPTER}
    costs = {seed: metrics["clean"] - metrics["augmented"] for seed, metrics in without.items()}
    for run in runs:
        gain = run["metrics"]["augmented"] - without[run["seed"]]["augmented"]
        is_defined = run["method"] != NO_ADAPTER and min(costs.values()) >= _LEAST_COST
        run["metrics"]["won_back"] = gain / costs[run["seed"]] if is_defined else None


def _cell(found: Interval | None, as_percentage: bool) -> str:
    if found is None:
        return "–"
    factor, digits = (100, 1) if as_percentage else (1, 3)
    spread = f" ± {factor * found.half_width:.{digits}f}" if found.count > 1 else ""
    return f"{factor * found.mean:.{digits}f}{spread}".replace("-", "−")
