import logging
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, get_args

from lightning.pytorch import LightningModule
from torch import nn

from pmh_lightning.callbacks import PMHCallback
from pmh_lightning.errors import PMHError, choices_hint, require_choice, require_number
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.nuisance.base import require_nuisance
from pmh_lightning.nuisance.controls import ARMS, Arm, is_isotropic
from pmh_lightning.study.experiment import Data, Experiment, Split
from pmh_lightning.study.identity import require_same_study
from pmh_lightning.study.report import write_report
from pmh_lightning.study.result import FILE_NAME, StudyResult
from pmh_lightning.study.scores import OverShifts
from pmh_lightning.study.terminal import Terminal


def study(
    module: Callable[[], LightningModule],
    data: Callable[[], Data],
    nuisance: Nuisance,
    *,
    out: str | Path,
    arms: Sequence[str] = ARMS,
    seeds: int | Sequence[int] = 5,
    pmh: Mapping[str, Any] | None = None,
    trainer: Mapping[str, Any] | None = None,
    shift: Nuisance | None = None,
    shifted_data: Callable[[], Data] | None = None,
    over_shifts: OverShifts = "mean",
    score: str | None = None,
    higher_is_better: bool | None = None,
    margin: float = 0.01,
    drift_margin: float = 0.1,
    split: Split = "test",
) -> StudyResult:
    """Train every arm on every seed, print a table and a verdict, and write ``study.json`` and ``report.html``.

    Args:
        module: Makes a new, untrained LightningModule. It is called once the run's seed is set.
        data: Makes a LightningDataModule, or loaders as ``(train, test)`` or ``(train, val, test)``. It returns None
            for a module that has its own loaders.
        nuisance: What the ``matched`` arm trains against.
        out: The study's folder. Runs that it holds already are kept, and not repeated.
        arms: Which arms to train.
        seeds: How many seeds, or which.
        pmh: Further arguments of ``PMHCallback``, for all arms.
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
    pmh, trainer, folder = dict(pmh or {}), dict(trainer or {}), Path(out).expanduser()
    _check_arguments(module, data, nuisance, pmh, trainer, folder)
    if shift is not None:
        require_nuisance("shift", shift)
    require_choice("over_shifts", over_shifts, get_args(OverShifts))
    require_number("margin", margin, positive=True)
    require_number("drift_margin", drift_margin, positive=True, at_most=1)
    require_choice("split", split, get_args(Split))
    chosen_arms, skipped = _choose_arms(arms, nuisance)
    chosen_seeds = _choose_seeds(seeds)
    experiment = Experiment(module, data, nuisance, shift, over_shifts, shifted_data, pmh, trainer, split)

    with _lightning_hushed() as announcements:
        trial = experiment.try_out(chosen_arms, score, higher_is_better)
        result = StudyResult(
            trial.settings,
            trial.score,
            trial.higher_is_better,
            margin,
            drift_margin,
            {name: version(name) for name in ("pmh-lightning", "lightning", "torch")},
            trial.fingerprint,
            skipped,
        )
        is_writer = trial.trainer.is_global_zero
        stored = StudyResult.load(folder) if is_writer and (folder / FILE_NAME).exists() else None
        if (stored := trial.trainer.strategy.broadcast(stored)) is not None:
            require_same_study(stored, result, folder)
            result.runs, result.skipped = stored.runs, stored.skipped | skipped
        done = {(run.arm, run.seed) for run in result.runs}
        # Seed by seed, so that a study that is stopped early still compares every arm.
        pending = [(arm, seed) for seed in chosen_seeds for arm in chosen_arms if (arm, seed) not in done]

        terminal = Terminal(shown=is_writer)
        terminal.introduce(announcements, len(done))
        with terminal.progress(len(pending)):
            for arm, seed in pending:
                run_folder = folder / "runs" / f"{arm}-{seed}"
                if is_writer:
                    result.save(_made(folder))
                    shutil.rmtree(run_folder, ignore_errors=True)  # what a killed run left
                result.runs.append(experiment.run(arm, seed, trial, run_folder, terminal.start_run(arm, seed)))
                terminal.finish_run(result.runs[-1])
    if is_writer:
        result.save(folder)
        write_report(result, folder / "report.html")
        terminal.conclude(result, folder)
    return result


def _check_arguments(
    module: object, data: object, nuisance: Nuisance, pmh: dict[str, Any], trainer: dict[str, Any], folder: Path
) -> None:
    for name, factory in (("module", module), ("data", data)):
        if isinstance(factory, nn.Module) or not callable(factory):
            raise PMHError(f"{name}: every run needs a new one, so pass a function that makes it, or its class.")
    valid = [name for name in PMHCallback.__init__.__kwdefaults__ or () if name != "arm"]
    if unknown := [name for name in pmh if name not in valid]:
        raise PMHError(f"pmh: a study takes no argument {unknown[0]!r}. {choices_hint(unknown[0], valid)}")
    PMHCallback(nuisance, **pmh)
    if all(trainer.get(name) in (None, -1) for name in ("max_epochs", "max_steps", "max_time")) and not trainer.get(
        "callbacks"
    ):
        raise PMHError("trainer: say how long each run trains, as in trainer={'max_epochs': 10}.")
    given = trainer.get("callbacks") or []
    if any(isinstance(callback, PMHCallback) for callback in (given if isinstance(given, list | tuple) else [given])):
        raise PMHError("trainer: a study adds each arm's PMHCallback itself. Move this one's arguments to pmh.")
    if not (folder / FILE_NAME).exists() and ((folder / "runs").exists() or (folder / "report.html").exists()):
        raise PMHError(f"out: {folder} holds runs or a report.html that are not a study's. Choose another folder.")


def _choose_arms(given: Sequence[str], nuisance: Nuisance) -> tuple[list[Arm], dict[str, str]]:
    names = [given] if isinstance(given, str) else list(given)
    for name in names:
        require_choice("arms", name, ARMS)
    repeats = ("isotropic", "wrong") if is_isotropic(nuisance) else ()
    skipped = {arm: "the nuisance is isotropic, so it would be the same as matched" for arm in repeats if arm in names}
    if not (arms := [arm for arm in ARMS if arm in names and arm not in skipped]):
        raise PMHError(f"arms: none is left to train. Choose from {', '.join(a for a in ARMS if a not in repeats)}.")
    return arms, skipped


def _choose_seeds(given: int | Sequence[int]) -> list[int]:
    seeds = list(range(given) if isinstance(given, int) else dict.fromkeys(given))
    if not seeds or not all(isinstance(seed, int) and 0 <= seed < 2**32 for seed in seeds):
        raise PMHError(f"seeds: got {given!r}. Give how many, 1 or more, or a list of whole numbers from 0 up.")
    return seeds


def _made(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PMHError(f"out: {folder} cannot be made ({error.strerror}). Choose another folder.") from error
    return folder


@contextmanager
def _lightning_hushed() -> Iterator[list[str]]:
    """Each of many Trainers would print its banner and advice. Yields what the PMH callbacks said meanwhile."""
    announcements: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        if record.getMessage().startswith("PMH ("):
            announcements.append(record.getMessage())
        return record.levelno > logging.INFO

    prefixes = ("lightning.", "lightning_", "pytorch_lightning")
    loggers = [logging.getLogger(name) for name in list(logging.root.manager.loggerDict) if name.startswith(prefixes)]
    for logger in loggers:
        logger.addFilter(keep)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"(lightning|pytorch_lightning)\.")
            yield announcements
    finally:
        for logger in loggers:
            logger.removeFilter(keep)
