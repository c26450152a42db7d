"""A study's runs, what follows from them, and ``study.json``."""

import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pmh_lightning.estimate import Outlook
from pmh_lightning.nuisance.controls import ARMS
from pmh_lightning.report.stored import read_json, write_json
from pmh_lightning.study.statistics import Interval, interval, paired_difference
from pmh_lightning.study.verdict import Verdict, judge

_FORMAT = 1
FILE_NAME = "study.json"
METRICS = ("clean", "shifted", "drift", "tdi")


@dataclass(frozen=True)
class Run:
    """One arm on one seed. The ``metrics`` of a run that ``diverged`` are None."""

    arm: str
    seed: int
    metrics: dict[str, float | None]
    seconds: float
    diverged: bool = False
    warnings: list[str] = field(default_factory=list)


@dataclass
class StudyResult:
    """What ``study`` returns, and what its folder holds.

    Attributes:
        settings: What the runs have in common, and so what another call must share to add runs to the folder.
        score: The name under which the module logs the task's score.
        skipped: Why an arm was left out.
        fingerprint: Geometry and scores after one step, which tell apart data and models that ``settings`` does not.
        preflight: What was predicted before any run.
        train_rows: The size of the training set, where it has one.
        recipe: For a study of a built-in ``task`` from the command line, the config keys that were ``changed``.
    """

    settings: dict[str, Any]
    score: str
    higher_is_better: bool
    margin: float
    drift_margin: float
    versions: dict[str, str]
    fingerprint: list[float]
    skipped: dict[str, str] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    preflight: Outlook | None = None
    train_rows: int | None = None
    recipe: dict[str, Any] | None = None

    @property
    def arms(self) -> list[str]:
        """PMH's own, then the baselines."""
        trained = dict.fromkeys(run.arm for run in self.runs)
        return [arm for arm in dict.fromkeys([*ARMS, *trained]) if arm in trained]

    @property
    def verdicts(self) -> dict[str, Verdict]:
        """For ``"score"``, which is the task's under the shift, and for ``"drift"``."""
        trained = {run.seed for run in self.runs if run.arm in ("erm", "augment") and not run.diverged}
        lost = sum(run.arm == "matched" and run.diverged and run.seed in trained for run in self.runs)
        drift = self.values("drift")
        reference = drift.get("augment") or drift.get("erm") or {0: 0.0}
        return {
            "score": judge(self.values("shifted"), self.margin, self.higher_is_better, lost),
            "drift": judge(drift, self.drift_margin * statistics.fmean(reference.values()), False, lost),
        }

    @property
    def clean_change(self) -> Interval | None:
        """The clean score of ``matched`` minus that of ``erm``, paired by seed."""
        clean = self.values("clean")
        return paired_difference(clean.get("matched", {}), clean.get("erm", {}))

    def values(self, metric: str) -> dict[str, dict[int, float]]:
        """By arm and seed."""
        return {
            arm: {r.seed: value for r in self.runs if r.arm == arm and (value := r.metrics.get(metric)) is not None}
            for arm in self.arms
        }

    def metrics_under(self, prefix: str) -> list[str]:
        """The names that follow ``prefix`` in any run's metrics, such as the layers under ``"drift/"``."""
        names = dict.fromkeys(name for run in self.runs for name in run.metrics)
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

    def means(self, metric: str) -> dict[str, Interval | None]:
        """By arm, over seeds."""
        return {arm: interval(list(by_seed.values())) for arm, by_seed in self.values(metric).items()}

    def save(self, folder: str | Path) -> None:
        """Write ``study.json``."""
        change = self.clean_change
        content = {
            "format": _FORMAT,
            **asdict(self),
            "verdicts": {name: asdict(verdict) for name, verdict in self.verdicts.items()},
            "clean_change": change and asdict(change),
        }
        write_json(Path(folder, FILE_NAME).expanduser(), content)

    @classmethod
    def load(cls, folder: str | Path) -> "StudyResult":
        """Read the ``study.json`` in ``folder``."""

        def build(content: dict[str, Any]) -> "StudyResult":
            stored = {name: content[name] for name in cls.__dataclass_fields__ if name in content}
            stored["runs"] = [Run(**run) for run in content["runs"]]
            stored["preflight"] = content.get("preflight") and Outlook.from_dict(content["preflight"])
            return cls(**stored)

        return read_json(Path(folder, FILE_NAME).expanduser(), _FORMAT, "a study's result", build)
