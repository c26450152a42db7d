import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from lightning.pytorch import LightningModule
from torch import nn

from pmh_lightning._probing.estimation import remembering
from pmh_lightning._probing.scores import OverShifts
from pmh_lightning._storage.files import require_own
from pmh_lightning._trainers import ONE_DEVICE, as_callbacks, lightning_hushed, versions
from pmh_lightning.arms.arm import Setting
from pmh_lightning.callbacks import Baseline, PMHCallback
from pmh_lightning.errors import PMHError, require_choice, require_number
from pmh_lightning.estimate import Outlook
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.nuisance.base import require_nuisance
from pmh_lightning.study.judging.verdict import FEWEST_SEEDS
from pmh_lightning.study.result import FILE_NAME, Job, StudyResult
from pmh_lightning.study.running.coordinator import Coordinator
from pmh_lightning.study.running.data import Data
from pmh_lightning.study.running.evaluation import Evaluation, Split
from pmh_lightning.study.running.experiment import Experiment
from pmh_lightning.study.running.launchers import launched
from pmh_lightning.study.running.launchers.base import Jobs
from pmh_lightning.study.running.lineup import Lineup
from pmh_lightning.study.running.requeueing import requeued_at_signal
from pmh_lightning.study.running.try_out import try_out
from pmh_lightning.study.tuning import Tuning

_MARGIN = 0.01


@dataclass(frozen=True)
class Origin:
    """What the command line knows of a study."""

    recipe: dict[str, Any] | None
    config: dict[str, Any]


def study(
    module: Callable[[], LightningModule],
    data: Callable[..., Data],
    nuisance: Nuisance,
    *,
    out: str | Path,
    arms: Sequence[str] | None = None,
    seeds: int | Sequence[int] | None = None,
    pmh: Mapping[str, Any] | None = None,
    baselines: Mapping[str, Baseline] | None = None,
    trainer: Mapping[str, Any] | None = None,
    shift: Nuisance | None = None,
    shifted_data: Callable[[], Data] | None = None,
    over_shifts: OverShifts = "mean",
    score: str | None = None,
    higher_is_better: bool | None = None,
    margin: float | None = None,
    drift_margin: float = 0.1,
    split: Split = "test",
    agreement: bool = False,
    tune: Tuning | None = None,
    start_from: str | Path | None = None,
    jobs: Jobs = 1,
    slurm: Mapping[str, Any] | None = None,
    folds: int | None = None,
    _origin: Origin | None = None,
) -> StudyResult:
    """Train PMH and its alternatives on several seeds, and say which model to use and whether PMH helped.

    Each method is called an arm. The arms include ``matched``, which is PMH, plain training (``erm``), the same
    perturbations without a penalty (``augment``), and controls that point the nuisance in other directions. Every run
    is scored on clean data and under a shift. The study prints a summary, and writes ``study.json`` and
    ``report.html``.

    Args:
        module: A function or class that makes a new, untrained LightningModule. It is called once the run's seed is
            set.
        data: A function that makes a LightningDataModule, or loaders as ``(train, test)`` or ``(train, val, test)``. It
            returns None for a module that has its own loaders.
        nuisance: The nuisance that the ``matched`` arm trains against.
        out: The folder of the study. Runs that it holds already are kept, and not repeated.
        arms: The names of the arms to train. By default they are PMH and its five controls, the ``baselines``, the
            projection of a subspace, and each rival method that applies to the data. If PMH adapts to ``unlabelled``
            samples, its controls are only ``erm`` and ``augment``.
        seeds: The number of seeds, or a list of them. By default there are 5, or one for each fold.
        pmh: Further arguments of ``PMHCallback``, which all arms share.
        baselines: Other methods to train, by the name of their arm, such as ``{"vat": VAT(radius=1.0)}``.
        trainer: Arguments for Lightning's Trainer. They must bound the training, as ``max_epochs`` does.
        shift: The deployment shift, which is applied to the test data at the place where δ is added. By default the
            shifted data is the test loaders after the first if there are several, and the test data under ``nuisance``
            if not.
        shifted_data: A function that makes data that is shifted already, to score on instead. Drift is still measured
            under ``shift``.
        over_shifts: Whether the shifted score is the ``"mean"`` or the ``"worst"`` over the test loaders after the
            first.
        score: The name under which ``test_step`` logs the task's score. It may be left out if only one is logged.
        higher_is_better: Whether a higher score is a better one. By default it follows from a usual name, such as
            accuracy or loss.
        margin: The smallest gain in the score that counts, in the score's units. By default it is 0.01 or, for a
            table's quantity, a hundredth of its standard deviation.
        drift_margin: The smallest fall in drift that counts, as a share of the ``augment`` arm's drift.
        split: The data that is scored. Pass ``"val"`` to choose settings without looking at the test data.
        agreement: Whether ``predict_dataloader`` holds samples from the deployment, on which to report how predictions
            agree. If nothing else is shifted, the study then says that the accuracy in deployment is unknown.
        tune: A search for each arm's settings on validation data, which is made before its runs.
        start_from: A ``.ckpt``, ``.pt`` or ``.safetensors`` file whose weights every run starts from.
        jobs: The number of runs that go side by side, each on one of the Trainer's devices. ``"auto"`` is one for each
            GPU.
        slurm: Parameters of submitit's ``SlurmExecutor``, such as ``{"time": 60, "gpus_per_node": 1}``. Each run is
            then a task of an array job.
        folds: The number of folds of a small data set. ``data`` is then called as ``data(fold=seed % folds)``, so that
            the verdict is over folds and not over one test set.

    Returns:
        The runs, with the verdict on PMH and the recommended model.

    Raises:
        PMHError: If an argument is invalid, if the module logs no usable score, or if ``out`` holds a study with other
            settings.

    Example:
        This is the smallest study. A verdict needs three seeds or more, and real training.

        >>> import tempfile
        >>> import lightning as L
        >>> import torch
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> from pmh_lightning.nuisance import Isotropic
        >>> class Model(L.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.encoder, self.head = nn.Linear(4, 8), nn.Linear(8, 2)
        ...     def training_step(self, batch, batch_idx):
        ...         return nn.functional.cross_entropy(self.head(self.encoder(batch[0])), batch[1])
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), lr=0.1)
        ...     def test_step(self, batch, batch_idx):
        ...         self.log("test/loss", self.training_step(batch, batch_idx))
        >>> def data():
        ...     x = torch.randn(2, 16, 4)
        ...     return tuple(DataLoader(TensorDataset(half, (half[:, 0] > 0).long()), batch_size=16) for half in x)
        >>> options = {"arms": ["erm", "matched"], "seeds": 1, "trainer": {"max_steps": 2, "accelerator": "cpu"}}
        >>> with tempfile.TemporaryDirectory() as folder:  # doctest: +ELLIPSIS
        ...     result = study(Model, data, Isotropic(0.1), out=folder, **options)
        PMH: ...
        >>> result.verdicts["score"].label
        'too few seeds to tell'
    """
    trainer, folder = dict(trainer or {}), Path(out).expanduser()
    _check_arguments(module, data, trainer, folder)
    require_nuisance("nuisance", nuisance)
    if shift is not None:
        require_nuisance("shift", shift)
    all_arms = Lineup(Setting(remembering(nuisance), dict(pmh or {})), baselines or {})
    require_choice("over_shifts", over_shifts, get_args(OverShifts))
    if margin is not None:
        require_number("margin", margin, positive=True)
    require_number("drift_margin", drift_margin, positive=True, at_most=1)
    _check_folds(folds, data, {"tune": tune, "shifted_data": shifted_data, "agreement": agreement})
    require_choice("split", split, get_args(Split))
    if tune is not None and not isinstance(tune, Tuning):
        raise PMHError(f"`tune`: got {tune!r}. Give a `pmh_lightning.study.Tuning`, such as `Tuning(trials=16)`.")
    chosen_seeds = _choose_seeds((folds or 5) if seeds is None else seeds)
    limits = {stage: trainer.get(f"limit_{stage}_batches") for stage in ("val", "test", "predict")}
    evaluation = Evaluation(all_arms, shift, over_shifts, shifted_data, split, agreement, limits)
    start = None if start_from is None else Path(start_from).expanduser().absolute()
    experiment = Experiment(module, data, all_arms, trainer, evaluation, start, folds)

    with lightning_hushed(), requeued_at_signal(trainer), launched(jobs, slurm, trainer, folder) as launcher:
        here = replace(experiment, trainer=launcher.trainer(trainer))
        tried = try_out(here, arms, score, higher_is_better, tune)
        if margin is None:
            quantity = None if tried.domains is None else tried.domains.quantity
            margin = _MARGIN * (quantity[1] if quantity and tried.scoring.score.endswith("rmse") else 1)
        result = StudyResult(
            tried.settings,
            tried.scoring.score,
            tried.scoring.higher_is_better,
            margin,
            drift_margin,
            versions(),
            tried.fingerprint,
            tried.skipped,
            preflight=tried.findings.outlook,
            train_rows=tried.findings.train_rows,
            recipe=_origin.recipe if _origin else None,
            config=_origin.config if _origin else None,
            data_notes=tried.notes,
            is_simulated=agreement and tried.shift_is_the_nuisance,
            clean_limit=None if tune is None else margin if tune.clean_limit is None else tune.clean_limit,
            records={arm: tried.lineup.record(arm) for arm in tried.arms},
            contents=tried.contents,
        )
        experiment = experiment.with_arms(tried.lineup.for_workers())
        coordinator = Coordinator(result, experiment, tried, launcher, folder, tune)
        with coordinator.alone_in_folder():
            coordinator.complete(chosen_seeds)
            launcher.close()
            coordinator.conclude()
    return result


def preflight_of_task(
    module: Callable[[], LightningModule],
    data: Callable[[], Data],
    nuisance: Nuisance,
    pmh: Mapping[str, Any],
    trainer: Mapping[str, Any],
    start_from: str | None,
) -> Outlook:
    """The preflight that a study of this task would run, on one device."""
    arms = Lineup(Setting(nuisance, pmh), {})
    evaluation = Evaluation(arms, nuisance, "mean", None, "val", agreement=False)
    start = None if start_from is None else Path(start_from)
    experiment = Experiment(module, data, arms, {**trainer, **ONE_DEVICE}, evaluation, start)
    with lightning_hushed():
        outlook = experiment.fit(Job("erm", 0), "check").findings.outlook
    if outlook is None:
        raise PMHError(
            "The training data gave no batch, so there is nothing to check. Give data with a sample or more."
        )
    return outlook


def _check_arguments(module: object, data: object, trainer: dict[str, Any], folder: Path) -> None:
    for name, factory in (("module", module), ("data", data)):
        if isinstance(factory, nn.Module) or not callable(factory):
            raise PMHError(f"`{name}`: every run needs a new one, so pass a function that makes it, or its class.")
    if all(trainer.get(name) in (None, -1) for name in ("max_epochs", "max_steps", "max_time")) and not trainer.get(
        "callbacks"
    ):
        raise PMHError("`trainer`: say how long each run trains, as in `trainer={'max_epochs': 10}`.")
    if any(isinstance(callback, PMHCallback | Baseline) for callback in as_callbacks(trainer.get("callbacks"))):
        raise PMHError(
            "`trainer`: a study adds each arm's PMHCallback or baseline itself. Give a PMHCallback's arguments as "
            "`pmh`, and a baseline in `baselines`."
        )
    require_own(folder, FILE_NAME, ["runs", "report.html", "samples.safetensors", "data_card.json"], "a study's")
    if (folder / FILE_NAME).exists() and StudyResult.load(folder).is_closed:
        raise PMHError(
            f"`out`: an earlier version made the study in {folder}, and new runs would have other defaults, "
            "so none can "
            f"be added. Choose another folder to train in. `pmh report {folder}` and `pmh export {folder}` still work."
        )


def _check_folds(folds: int | None, data: Callable[..., Data], others: Mapping[str, Any]) -> None:
    if folds is None:
        return
    if not isinstance(folds, int) or folds < FEWEST_SEEDS:
        raise PMHError(f"`folds`: got {folds!r}, but a verdict needs {FEWEST_SEEDS} folds or more.")
    try:
        inspect.signature(data).bind(fold=0)
    except TypeError:
        raise PMHError("`data`: with `folds` it is called as `data(fold=0)`, so give it an argument `fold`.") from None
    given = [name for name, value in others.items() if value]
    if given:
        raise PMHError(
            f"`folds` cannot be combined with `{given[0]}`, which takes one split for all runs. Leave one of them out."
        )


def _choose_seeds(given: int | Sequence[int]) -> list[int]:
    seeds = list(range(given) if isinstance(given, int) else dict.fromkeys(given))
    if not seeds or not all(isinstance(seed, int) and 0 <= seed < 2**32 for seed in seeds):
        raise PMHError(
            f"`seeds`: got {given!r}. Give the number of seeds, which is 1 or more, or a list of whole numbers from 0 "
            "up."
        )
    return seeds
