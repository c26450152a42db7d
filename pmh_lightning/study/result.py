"""A study's runs, what follows from them, and ``study.json``."""

import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pmh_lightning._storage.files import read_json, write_json
from pmh_lightning._storage.migrations.studies import STUDY_FORMAT, todays_study
from pmh_lightning.estimate import Outlook
from pmh_lightning.nuisance.controls import ARMS
from pmh_lightning.study.judging.recommendation import Recommendation, recommend
from pmh_lightning.study.judging.statistics import Interval, interval, paired_difference
from pmh_lightning.study.judging.verdict import Verdict, judge, unknown
from pmh_lightning.study.tuning import Rule, Trial, Values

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
    """The outcome of training one arm on one seed.

    Attributes:
        arm: The name of the arm, which is one of the methods that the study compares.
        seed: The seed of the run.
        metrics: The measurements by name, such as the ``"clean"`` and ``"shifted"`` scores, ``"drift"`` and ``"tdi"``.
            They are None if the run diverged.
        seconds: The time that fitting took.
        diverged: Whether training ended in NaN or infinity.
        warnings: The messages of the warnings that the run raised.
        checkpoint: The name of the checkpoint in the run's folder, if it has one.
        model: The name of the stored model in the run's folder, for an arm that needs no Trainer and has no seeds.
        finding: What such an arm found out about the deployment, in words.
        shares: The deployment's class shares, if the arm estimated them.
        is_like_source: Whether the arm found nothing that tells the deployment from the source.
    """

    arm: str
    seed: int
    metrics: dict[str, float | None]
    seconds: float
    diverged: bool = False
    warnings: list[str] = field(default_factory=list)
    checkpoint: str | None = None
    model: str | None = None
    finding: str = ""
    shares: list[float] | None = None
    is_like_source: bool = False


@dataclass(frozen=True)
class ArmRecord:
    """What a study keeps of an arm's definition, for its recommendation, its report and an export.

    Attributes:
        description: What the arm is, in a few words.
        is_control: Whether it is only there to be compared with.
        is_plain: Whether it is the plain model that a gain is measured against.
        assumes_no_shift: Whether it learns from the source alone, so that it may be chosen if nothing has shifted.
        is_without_pmh: The name of the arm that it equals but for PMH's penalty, if there is one.
        gain_a_change: What a prediction that differs from the plain model's has been worth on the benchmark.
        trusted_because: Why it is recommended unless the study's own samples speak against it, if it is.
        callback: The config entry of a network's callback, or its arguments under ``"pmh"`` for a ``PMHCallback``. It
            is empty for one of your baselines, and None for an arm that needs no Trainer.
        adapts: Whether it learns from the deployment, so that a low score on the source is not held against it.

    Example:
        >>> ArmRecord("gradient-boosted trees").is_control
        False
    """

    description: str
    is_control: bool = False
    is_plain: bool = False
    assumes_no_shift: bool = False
    is_without_pmh: str | None = None
    gain_a_change: list[float] | None = None
    trusted_because: str | None = None
    callback: dict[str, Any] | None = None
    adapts: bool = False


@dataclass
class StudyResult:
    """The result of ``study``, which is also what the ``study.json`` in its folder holds.

    Start with ``recommendation`` and ``verdicts``, and use ``means`` for the scores of each arm.

    Attributes:
        settings: The settings that all runs share. Another call must have the same to add runs to the folder.
        score: The name under which the module logs the task's score.
        higher_is_better: Whether a higher score is a better one.
        margin: The smallest gain in the score that counts, in the score's units.
        drift_margin: The smallest fall in drift that counts, as a share of the ``augment`` arm's drift.
        versions: The versions of the packages that ran the study.
        fingerprint: The geometry and scores after one training step. They tell apart data and models that ``settings``
            does not.
        skipped: The reason why an arm was left out, by the arm's name.
        runs: The runs that have finished, each of one arm on one seed.
        preflight: The prediction that was made before any run, if there was one.
        train_rows: The number of training samples, if it is known.
        recipe: The name of the built-in ``task`` and the config keys that were ``changed``, for a study from the
            command line.
        config: The whole config of a study from the command line.
        data_notes: The notes on what was filled in or left out when the data was read.
        is_simulated: Whether the deployment has no labels, so that the shifted score is only that under the nuisance.
        trials: The trials of the search for each arm's settings, if there was a search.
        clean_limit: The most clean score that the search allowed a setting to lose.
        row_errors: The standard errors that come from the choice of test samples, by metric. There is one for each arm,
            and for differences such as ``"matched-erm"``. They are known if the score is accuracy, RMSE, MSE or MAE.
        records: What is kept of each arm's definition, by the arm's name.
        contents: A summary of the data, the code and the optimiser, which shows changes that one step does not.
        is_closed: Whether an earlier release made the study, so that no run can be added to it.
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
    records: dict[str, ArmRecord] = field(default_factory=dict)
    contents: dict[str, Any] = field(default_factory=dict)
    is_closed: bool = False

    @property
    def arms(self) -> list[str]:
        """The names of the arms that have runs: PMH and its controls first, and then the baselines and rivals."""
        trained = dict.fromkeys(run.arm for run in self.runs)
        return [arm for arm in dict.fromkeys([*ARMS, *trained]) if arm in trained]

    @property
    def folds(self) -> int | None:
        """The number of folds that the seeds take in turn, or None if all runs share one split."""
        return self.settings.get("folds")

    @property
    def recommendation(self) -> Recommendation | None:
        """The model to use and the reason, or None if there are no validation scores to go by."""
        return recommend(self)

    @property
    def verdicts(self) -> dict[str, Verdict]:
        """The verdicts on PMH: under ``"score"`` for the task's score under the shift, and under ``"drift"``."""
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
    def _trusted(self) -> str | None:
        """The arm that is recommended unless the study's own samples speak against it."""
        finished = (run.arm for run in self.runs if not run.diverged)
        return next((arm for arm in finished if self._record(arm).trusted_because), None)

    def _record(self, arm: str) -> ArmRecord:
        return self.records.get(arm, ArmRecord(arm))

    def _called(self, arm: str) -> str:
        """Its name in a sentence, for a reader who does not know the field's word for plain training."""
        return "plain training" if arm == "erm" else arm

    def _plain_beside(self, arm: str) -> str | None:
        """The plain model of the same kind as this arm, with or without a Trainer, or else any."""
        plain = [name for name in self.arms if self._record(name).is_plain]
        return min(plain, key=lambda name: (name in self._seedless) != (arm in self._seedless), default=None)

    @property
    def _rule(self) -> Rule:
        """The rule by which the search chooses its best trial."""
        plain = next(iter(self._trials_of("erm")), None)
        return Rule(self.higher_is_better, plain.clean if plain else None, self.clean_limit)

    def _trials_of(self, arm: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.arm == arm]

    def chosen(self, arm: str) -> Values:
        """Look up the settings that the search chose for an arm.

        Args:
            arm: The name of the arm.

        Returns:
            The settings that the search changed, by name. It is empty if the given ones won, or if there was no search.
        """
        best = self._rule.best(self._trials_of(arm))
        return best.values if best else {}

    def values(self, metric: str) -> dict[str, dict[int, float]]:
        """Collect one metric from every run.

        Args:
            metric: The metric's name, such as ``"clean"``, ``"shifted"``, ``"drift"`` or ``"tdi"``.

        Returns:
            The values by arm, and then by seed. Runs without the metric are left out.
        """
        found: dict[str, dict[int, float]] = {arm: {} for arm in self.arms}
        for run in self.runs:
            value = run.metrics.get(metric)
            if value is not None:
                found[run.arm][run.seed] = value
        return found

    def _metrics_under(self, prefix: str) -> list[str]:
        """The names that follow ``prefix`` in any run's metrics, such as the layers under ``"drift/"``."""
        names = dict.fromkeys(name for run in self.runs for name in run.metrics)
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

    def means(self, metric: str) -> dict[str, Interval | None]:
        """Average one metric over the seeds.

        Args:
            metric: The metric's name, such as ``"clean"``, ``"shifted"``, ``"drift"`` or ``"tdi"``.

        Returns:
            Each arm's mean with its 95% interval, or None for an arm without the metric. The interval also covers the
            choice of test samples, where ``row_errors`` has it.
        """
        errors, seedless = self.row_errors.get(metric, {}), self._seedless
        return {
            arm: interval(list(by_seed.values()), errors.get(arm), arm not in seedless, self.folds)
            for arm, by_seed in self.values(metric).items()
        }

    def save(self, folder: str | Path) -> None:
        """Write the result to ``study.json``.

        Args:
            folder: The folder to write the file into.
        """
        change, recommendation = self.clean_change, self.recommendation
        content = {
            "format": STUDY_FORMAT,
            **asdict(self),
            "recommendation": recommendation and asdict(recommendation),
            "verdicts": {name: asdict(verdict) for name, verdict in self.verdicts.items()},
            "clean_change": change and asdict(change),
        }
        write_json(Path(folder, FILE_NAME).expanduser(), content)

    @classmethod
    def load(cls, folder: str | Path) -> "StudyResult":
        """Read a study's result from its ``study.json``.

        Args:
            folder: The folder of the study.

        Returns:
            The result, with the runs that had finished when it was written.

        Raises:
            PMHError: If the file is missing or damaged, or was written by a newer version.
        """

        def build(written: dict[str, Any]) -> "StudyResult":
            content = todays_study(written)
            stored = {name: content[name] for name in cls.__dataclass_fields__ if name in content}
            stored["runs"] = [Run(**run) for run in content["runs"]]
            stored["trials"] = [Trial(**trial) for trial in content.get("trials", [])]
            stored["preflight"] = content.get("preflight") and Outlook._from_dict(content["preflight"])
            stored["records"] = {arm: ArmRecord(**record) for arm, record in content["records"].items()}
            return cls(**stored)

        return read_json(Path(folder, FILE_NAME).expanduser(), STUDY_FORMAT, "a study's result", build)
