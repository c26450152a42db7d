import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from lightning.pytorch import LightningModule
from torch import nn

from pmh_lightning.callbacks import Baseline, PMHCallback
from pmh_lightning.errors import PMHError, require_choice, require_number
from pmh_lightning.estimate import Outlook
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.nuisance.base import require_nuisance
from pmh_lightning.report.stored import made
from pmh_lightning.scores import OverShifts
from pmh_lightning.study.arms import Arms
from pmh_lightning.study.data import Data
from pmh_lightning.study.evaluation import Evaluation, Split
from pmh_lightning.study.experiment import Experiment
from pmh_lightning.study.identity import require_same_study
from pmh_lightning.study.report import keep_samples, page_of
from pmh_lightning.study.result import FILE_NAME, StudyResult
from pmh_lightning.study.terminal import Terminal
from pmh_lightning.trainers import ONE_DEVICE, lightning_hushed, versions


def study(
    module: Callable[[], LightningModule],
    data: Callable[[], Data],
    nuisance: Nuisance,
    *,
    out: str | Path,
    arms: Sequence[str] | None = None,
    seeds: int | Sequence[int] = 5,
    pmh: Mapping[str, Any] | None = None,
    baselines: Mapping[str, Baseline] | None = None,
    trainer: Mapping[str, Any] | None = None,
    shift: Nuisance | None = None,
    shifted_data: Callable[[], Data] | None = None,
    over_shifts: OverShifts = "mean",
    score: str | None = None,
    higher_is_better: bool | None = None,
    margin: float = 0.01,
    drift_margin: float = 0.1,
    split: Split = "test",
    _recipe: Mapping[str, Any] | None = None,
) -> StudyResult:
    """Train every arm on every seed, print a table and a verdict, and write ``study.json`` and ``report.html``.

    Args:
        module: Makes a new, untrained LightningModule. It is called once the run's seed is set.
        data: Makes a LightningDataModule, or loaders as ``(train, test)`` or ``(train, val, test)``. It returns None
            for a module that has its own loaders.
        nuisance: What the ``matched`` arm trains against.
        out: The study's folder. Runs that it holds already are kept, and not repeated.
        arms: Which arms to train. By default PMH's six, the baselines and, for a subspace, its projection.
        seeds: How many seeds, or which.
        pmh: Further arguments of ``PMHCallback``, for all arms.
        baselines: Other methods, by the name of their arm, such as ``{"vat": VAT(radius=1.0)}``.
        trainer: Arguments of the Trainer. They must bound the training, as ``max_epochs`` does.
        shift: The deployment shift, applied to the test data where δ is added. By default, the test loaders after
            the first if there are several, and ``nuisance`` if not.
        shifted_data: Makes data that is shifted already, to score on instead. Drift is still measured under ``shift``.
        over_shifts: Whether the mean or the worst score of those further test loaders is the shifted score.
        score: The name under which ``test_step`` logs the task's score. It may be left out if only one is logged.
        higher_is_better: Of the score. By default it follows from a usual name, such as accuracy or loss.
        margin: The smallest gain in the score that counts, in the score's units.
        drift_margin: The smallest fall in drift that counts, as a share of the ``augment`` arm's drift.
        split: ``"val"`` scores on the validation data, for choosing settings without looking at the test data.
    """
    trainer, folder = dict(trainer or {}), Path(out).expanduser()
    all_arms = Arms(nuisance, dict(pmh or {}), baselines or {})
    _check_arguments(module, data, trainer, folder)
    if shift is not None:
        require_nuisance("shift", shift)
    require_choice("over_shifts", over_shifts, get_args(OverShifts))
    require_number("margin", margin, positive=True)
    require_number("drift_margin", drift_margin, positive=True, at_most=1)
    require_choice("split", split, get_args(Split))
    chosen_arms, skipped = all_arms.choose(arms)
    chosen_seeds = _choose_seeds(seeds)
    experiment = Experiment(
        module, data, all_arms, trainer, Evaluation(all_arms, shift, over_shifts, shifted_data, split)
    )

    with lightning_hushed() as announcements:
        trial = experiment.try_out(chosen_arms, score, higher_is_better)
        result = StudyResult(
            trial.settings,
            trial.score,
            trial.higher_is_better,
            margin,
            drift_margin,
            versions(),
            trial.fingerprint,
            skipped,
            preflight=trial.findings.outlook,
            recipe=None if _recipe is None else dict(_recipe),
            train_rows=trial.findings.train_rows,
        )
        is_writer = trial.trainer.is_global_zero
        stored = StudyResult.load(folder) if is_writer and (folder / FILE_NAME).exists() else None
        if (stored := trial.trainer.strategy.broadcast(stored)) is not None:
            require_same_study(stored, result, folder)
            result.runs, result.skipped = stored.runs, stored.skipped | skipped
            result.settings["baselines"] = stored.settings.get("baselines", {}) | result.settings["baselines"]
        done = {(run.arm, run.seed) for run in result.runs}
        # Seed by seed, so that a study that is stopped early still compares every arm.
        pending = [(arm, seed) for seed in chosen_seeds for arm in chosen_arms if (arm, seed) not in done]

        terminal = Terminal(shown=is_writer)
        terminal.introduce(announcements, result.preflight, len(done))
        with terminal.progress(len(pending)):
            for arm, seed in pending:
                run_folder = folder / "runs" / f"{arm}-{seed}"
                if is_writer:
                    result.save(made(folder))
                    shutil.rmtree(run_folder, ignore_errors=True)  # what a killed run left
                result.runs.append(experiment.run(arm, seed, trial, run_folder, terminal.start_run(arm, seed)))
                terminal.finish_run(result.runs[-1])
    if is_writer:
        result.save(folder)
        keep_samples(trial.samples, folder)
        page_of(result, folder).write_html(folder / "report.html")
        terminal.conclude(result, folder)
    return result


def preflight_of_task(
    module: Callable[[], LightningModule],
    data: Callable[[], Data],
    nuisance: Nuisance,
    pmh: Mapping[str, Any],
    trainer: Mapping[str, Any],
) -> Outlook:
    """The preflight that a study of this task would run, on one device."""
    arms = Arms(nuisance, pmh, {})
    with lightning_hushed():
        return Experiment(
            module, data, arms, {**trainer, **ONE_DEVICE}, Evaluation(arms, nuisance, "mean", None, "val")
        ).preflight()


def _check_arguments(module: object, data: object, trainer: dict[str, Any], folder: Path) -> None:
    for name, factory in (("module", module), ("data", data)):
        if isinstance(factory, nn.Module) or not callable(factory):
            raise PMHError(f"{name}: every run needs a new one, so pass a function that makes it, or its class.")
    if all(trainer.get(name) in (None, -1) for name in ("max_epochs", "max_steps", "max_time")) and not trainer.get(
        "callbacks"
    ):
        raise PMHError("trainer: say how long each run trains, as in trainer={'max_epochs': 10}.")
    given = trainer.get("callbacks") or []
    if any(
        isinstance(callback, PMHCallback | Baseline)
        for callback in (given if isinstance(given, list | tuple) else [given])
    ):
        raise PMHError(
            "trainer: a study adds each arm's PMHCallback or baseline itself. Move this one to pmh or baselines."
        )
    if not (folder / FILE_NAME).exists() and ((folder / "runs").exists() or (folder / "report.html").exists()):
        raise PMHError(f"out: {folder} holds runs or a report.html that are not a study's. Choose another folder.")


def _choose_seeds(given: int | Sequence[int]) -> list[int]:
    seeds = list(range(given) if isinstance(given, int) else dict.fromkeys(given))
    if not seeds or not all(isinstance(seed, int) and 0 <= seed < 2**32 for seed in seeds):
        raise PMHError(f"seeds: got {given!r}. Give how many, 1 or more, or a list of whole numbers from 0 up.")
    return seeds
