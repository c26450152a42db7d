"""A study's runs, what follows from them, and ``study.json``."""

import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pmh_lightning._core.stored import read_json, write_json
from pmh_lightning.estimate import Outlook
from pmh_lightning.nuisance.controls import ARMS
from pmh_lightning.study.judging.recommendation import Recommendation, recommend
from pmh_lightning.study.judging.statistics import Interval, interval, paired_difference
from pmh_lightning.study.judging.verdict import Verdict, judge, unknown
from pmh_lightning.study.tuning import Rule, Trial, Values

_FORMAT = 2
FILE_NAME = "study.json"
PROJECTION_FILE = "projection.pt"
METRICS = ("clean", "shifted", "drift", "tdi")


@dataclass(frozen=True)
class Job:
    """A run that is yet to be made, with the ``values`` that differ from the given ones. ``trial`` is for a search."""

    arm: str
    seed: int
    values: Values = field(default_factory=dict)
    trial: int | None = None

    def folder_in(self, study: Path) -> Path:
        return study / "runs" / (f"{self.arm}-{self.seed}" + ("" if self.trial is None else f"-trial{self.trial}"))


@dataclass(frozen=True)
class Run:
    """One arm on one seed. The ``metrics`` of a run that ``diverged`` are None.

    Its folder holds the ``checkpoint`` or, for an arm that needs no Trainer and has no seeds, the stored ``model``.
    """

    arm: str
    seed: int
    metrics: dict[str, float | None]
    seconds: float
    diverged: bool = False
    warnings: list[str] = field(default_factory=list)
    checkpoint: str | None = None
    model: str | None = None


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
        config: For a study from the command line, all of its config.
        data_notes: What was filled in or left out when the data was read.
        is_simulated: Whether the deployment has no labels, so that the shifted score is only that under the nuisance.
        trials: Those of the search, if there was one, and ``clean_limit`` is the most clean score that it could lose.
        row_errors: By metric, the standard errors that come from the choice of rows: of each arm, and of differences
            such as ``"matched-erm"``. They are known where the score is accuracy, RMSE, MSE or MAE.
        edition: That of the defaults under which the study began, and goes on. In the first there were no rivals, and
            a rank was chosen at the spectrum's widest gap.
        rivals: For each rival that is a callback, its entry in a config.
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
    config: dict[str, Any] | None = None
    data_notes: list[str] = field(default_factory=list)
    is_simulated: bool = False
    trials: list[Trial] = field(default_factory=list)
    clean_limit: float | None = None
    row_errors: dict[str, dict[str, float]] = field(default_factory=dict)
    edition: int = 2
    rivals: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def arms(self) -> list[str]:
        """PMH's own, then the baselines and the rivals."""
        trained = dict.fromkeys(run.arm for run in self.runs)
        return [arm for arm in dict.fromkeys([*ARMS, *trained]) if arm in trained]

    @property
    def folds(self) -> int | None:
        """How many folds the seeds take in turn, or None if all runs share one split."""
        return self.settings.get("folds")

    @property
    def recommendation(self) -> Recommendation | None:
        """Which model to use and why, or None if there are no validation scores to go by."""
        return recommend(self)

    @property
    def verdicts(self) -> dict[str, Verdict]:
        """For ``"score"``, which is the task's under the shift, and for ``"drift"``."""
        trained = {run.seed for run in self.runs if run.arm in ("erm", "augment") and not run.diverged}
        lost = sum(run.arm == "matched" and run.diverged and run.seed in trained for run in self.runs)
        drift = self.values("drift")
        reference = drift.get("augment") or drift.get("erm") or {0: 0.0}
        shifted, seedless = self.values("shifted"), self._seedless
        shifted |= {a: dict.fromkeys(shifted.get("matched", ()), shifted[a][0]) for a in seedless if shifted[a]}
        score = judge(shifted, self.margin, self.higher_is_better, lost, self.row_errors.get("shifted"), self.folds)
        return {
            "score": unknown(score) if self.is_simulated else score,
            "drift": judge(
                drift, self.drift_margin * statistics.fmean(reference.values()), False, lost, folds=self.folds
            ),
        }

    @property
    def clean_change(self) -> Interval | None:
        """The clean score of ``matched`` minus that of ``erm``, paired by seed."""
        clean, error = self.values("clean"), self.row_errors.get("clean", {}).get("matched-erm")
        return paired_difference(clean.get("matched", {}), clean.get("erm", {}), error, self.folds)

    @property
    def _seedless(self) -> set[str]:
        return {run.arm for run in self.runs if run.model}

    @property
    def _rule(self) -> Rule:
        """By which the search chooses."""
        plain = next(iter(self._trials_of("erm")), None)
        return Rule(self.higher_is_better, plain.clean if plain else None, self.clean_limit)

    def _trials_of(self, arm: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.arm == arm]

    def chosen(self, arm: str) -> Values:
        """What the search changed of the arm's given settings."""
        best = self._rule.best(self._trials_of(arm))
        return best.values if best else {}

    def values(self, metric: str) -> dict[str, dict[int, float]]:
        """By arm and seed."""
        return {
            arm: {r.seed: value for r in self.runs if r.arm == arm and (value := r.metrics.get(metric)) is not None}
            for arm in self.arms
        }

    def _metrics_under(self, prefix: str) -> list[str]:
        """The names that follow ``prefix`` in any run's metrics, such as the layers under ``"drift/"``."""
        names = dict.fromkeys(name for run in self.runs for name in run.metrics)
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

    def means(self, metric: str) -> dict[str, Interval | None]:
        """By arm, over seeds. The intervals also cover the choice of rows, where ``row_errors`` has it."""
        errors, seedless = self.row_errors.get(metric, {}), self._seedless
        return {
            arm: interval(list(by_seed.values()), errors.get(arm), arm not in seedless, self.folds)
            for arm, by_seed in self.values(metric).items()
        }

    def save(self, folder: str | Path) -> None:
        """Write ``study.json``."""
        change, recommendation = self.clean_change, self.recommendation
        content = {
            "format": _FORMAT,
            **asdict(self),
            "recommendation": recommendation and asdict(recommendation),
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
            stored["trials"] = [Trial(**trial) for trial in content.get("trials", [])]
            stored["preflight"] = content.get("preflight") and Outlook._from_dict(content["preflight"])
            stored.setdefault("edition", 1)
            return cls(**stored)

        return read_json(Path(folder, FILE_NAME).expanduser(), _FORMAT, "a study's result", build)
