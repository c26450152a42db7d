"""LightningCLI with this package's config sections, which runs fit, validate and test."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

from pmh_lightning._compat import CLIInternals, load_only_given_checkpoints, show_every_rank_every_row
from pmh_lightning._probing.scores import OverShifts
from pmh_lightning._storage.migrations.data import options_of_data
from pmh_lightning._trainers import ONE_DEVICE, as_callbacks
from pmh_lightning.callbacks import Baseline, GeometryMonitor, PMHCallback
from pmh_lightning.callbacks.starting_weights import StartingWeights
from pmh_lightning.cli.resuming import checkpoint_to_resume
from pmh_lightning.cli.saved_files import SaveConfigSparing
from pmh_lightning.cli.score_table import print_scores
from pmh_lightning.cli.task_help import TaskParserWithHelp
from pmh_lightning.cli.task_options import NamedTask, RecipeChanged, TaskOrOwnData, require_task
from pmh_lightning.domains.data import TwoDomains
from pmh_lightning.domains.network import size_before_launch
from pmh_lightning.errors import PMHError, require_number
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.study.running.evaluation import Split
from pmh_lightning.study.tuning import Tuning


@dataclass
class StudySection:
    """The options of ``pmh study`` that say how the task is judged.

    Args:
        shift: The deployment shift that the models are scored under. By default it is the data's own shifts, or else
            the nuisance that is trained against.
        over_shifts: Whether the shifted score is the mean or the worst score over the data's own shifts.
        score: The name under which the module logs the task's score.
        higher_is_better: Whether a higher score is a better one. By default it follows from a usual name, such as
            accuracy or loss.
        baselines: Other methods to train beside PMH, by the name of their arm.
        margin: The smallest gain in the score that counts, in the score's units. By default it is 0.01 or, for a
            table's quantity, a hundredth of its standard deviation.
        drift_margin: The smallest fall in drift that counts, as a share of the ``augment`` arm's drift.
        split: The data that is scored. To choose settings without looking at the test data, give ``val``, and the
            validation score's name as ``score``.
        agreement: Whether ``predict_dataloader`` holds samples from the deployment, on which to report how predictions
            agree.
        tune: A search for each arm's settings on validation data. To switch it on, give any of its keys, such as
            ``trials``.
        folds: The number of folds of a small data set. Each seed then trains and tests on the next fold.
    """

    shift: Nuisance | None = None
    over_shifts: OverShifts = "mean"
    score: str | None = None
    higher_is_better: bool | None = None
    baselines: dict[str, Baseline] | None = None
    margin: float | None = None
    drift_margin: float = 0.1
    split: Split = "test"
    agreement: bool = False
    tune: Tuning | None = None
    folds: int | None = None


def run(command: str, arguments: list[str]) -> None:
    require_task(arguments)
    TaskCLI([command, *arguments])


def note_untrained() -> None:
    print("pmh: no `--ckpt_path` was given, so the weights are those that the model starts with.", file=sys.stderr)


def checkpoint_at(path: str | Path) -> dict[str, Any]:
    """Without the values of its tensors."""
    try:
        checkpoint = torch.load(path, map_location="meta", weights_only=True)
        checkpoint["state_dict"]
        return checkpoint
    except Exception as error:  # a file of another kind can fail in any way
        raise PMHError(
            f"`ckpt_path`: {path} is not a Lightning checkpoint that loads with `weights_only=True` "
            f"({type(error).__name__}). Give a .ckpt file that `pmh fit` wrote."
        ) from None


class TaskCLI(CLIInternals, LightningCLI):
    _prog = "pmh"
    _description = "Trains or scores a task."
    _task_argument: tuple[type[NamedTask], str] = (
        TaskOrOwnData,
        "The name of a built-in task, a config file, or your source and deployment as two tables or image folders.",
    )

    def __init__(self, arguments: list[str], **options: Any) -> None:
        self._arguments = arguments
        super().__init__(
            parser_class=TaskParserWithHelp,
            parser_kwargs={"prog": self._prog, "description": self._description},
            seed_everything_default=0,
            save_config_callback=SaveConfigSparing,
            save_config_kwargs={"overwrite": True},
            auto_configure_optimizers=False,
            **options,
        )

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        parser = TaskParserWithHelp(**kwargs)
        parser.add_config_option()
        return parser

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            self.config = parser.parse_args(self._arguments)  # as `args`, they would be warned of beside sys.argv
        except RecipeChanged:
            self.config = parser.parse_args(self._arguments)
        command = self.config.get("subcommand")
        config, own = (self.config[command], self.parser_of(command)) if command else (self.config, parser)
        for section in ("trainer", "study"):
            if config.get(section) is None:  # a heading with nothing under it
                config[section] = own.get_defaults()[section]
        if isinstance(config.get("ckpt_path"), str):  # pmh diagnose takes several, and expands them itself
            config["ckpt_path"] = str(Path(config["ckpt_path"]).expanduser())
        require_number("trainer.accumulate_grad_batches", config.trainer.accumulate_grad_batches, positive=True)

    def add_arguments_to_parser(self, parser: Any) -> None:
        parser.add_task_argument(*self._task_argument)
        parser.add_short_forms()
        parser.add_argument(
            "--pmh", type=PMHCallback | None, help="The arguments of PMHCallback, or null to train without PMH."
        )
        parser.add_argument(
            "--monitor",
            type=GeometryMonitor | None,
            help="The arguments of GeometryMonitor, which logs how far the features move, or null to leave it out.",
        )
        parser.add_argument("--start_from", type=str | None, help="A file of weights that training starts from.")
        parser.add_class_arguments(StudySection, "study")

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        start = self.setting(self.config, "start_from")
        made = [start and StartingWeights(start), *(self.setting(self.config_init, key) for key in ("pmh", "monitor"))]
        ours = [callback for callback in made if callback]
        callbacks = as_callbacks(self.setting(self.config_init, "trainer.callbacks")) + ours
        trainer = super().instantiate_trainer(**kwargs | {"callbacks": list(callbacks)})
        if self.subcommand != "fit" and trainer.world_size > 1:
            # DDP's sampler repeats samples to give each rank as many, and would leave predictions out of order.
            if self._needs_every_rank(trainer):
                show_every_rank_every_row(trainer)
            elif trainer.is_global_zero:
                first = {"devices": 1 if trainer.strategy.root_device.type == "cpu" else trainer.device_ids[:1]}
                trainer = super().instantiate_trainer(**kwargs | ONE_DEVICE | first | {"callbacks": callbacks})
            else:  # torchrun or srun started this process
                raise SystemExit(0)
        load_only_given_checkpoints(trainer)
        return trainer

    def _needs_every_rank(self, trainer: Trainer) -> bool:
        """The model is sharded, or the data's own samplers share out the samples that are scored."""
        is_sharded = isinstance(trainer.strategy, DeepSpeedStrategy) or not isinstance(trainer.strategy, DDPStrategy)
        has_own_samplers = not self.setting(self.config, "trainer.use_distributed_sampler")
        return is_sharded or (has_own_samplers and self.subcommand != "predict")

    def apply_checkpoint(self) -> None:
        """A checkpoint's hyperparameters replace the model's options, and each that is replaced is named."""
        command = self.config.get("subcommand")
        path = self.config.get(f"{command}.ckpt_path")
        is_sharded = path is not None and Path(path, "meta.pt").exists()  # a folder, with a file for each rank
        checkpoint = checkpoint_at(path) if path is not None and Path(path).exists() and not is_sharded else {}
        saved, of_data = checkpoint.get("hyper_parameters", {}), self.config.get(f"{command}.data.init_args") or {}
        for name, value in options_of_data(checkpoint).items():
            if name in of_data:
                of_data[name] = value | (of_data[name] or {}) if isinstance(value, dict) else value
        given = dict(self.config[f"{command}.model"].get("init_args", {}).items()) if saved else {}
        if saved and "_class_path" not in saved:  # as a study's, which are those of the config's class
            model = {"class_path": self.config.get(f"{command}.model.class_path"), "dict_kwargs": saved}
            self.config = self.parser.parse_object({command: {"model": model}}, self.config)
        else:
            super().apply_checkpoint()
        for name, value in given.items():
            used = self.config.get(f"{command}.model.init_args.{name}")
            if value is not None and used != value:
                print(
                    f"pmh: `model.{name}` is {used!r}, as in the checkpoint, and not {value!r}. To train on from its "
                    "weights with other options, give the file as `--start_from` instead.",
                    file=sys.stderr,
                )
        if command == "fit" and path is not None and self.config.get("fit.start_from") is not None:
            print("pmh: `start_from` is not used, since training is resumed from `ckpt_path`.", file=sys.stderr)

    def fit(self, ckpt_path: str | None, **kwargs: Any) -> None:
        size_before_launch(self.trainer, self.model, self.datamodule)
        self.trainer.fit(ckpt_path=checkpoint_to_resume(self.trainer, ckpt_path, self._arguments), **kwargs)

    def after_fit(self) -> None:
        """Saves a run that was too short to validate, and scores the deployment's validation samples if it has any."""
        saver = None if self.trainer.fast_dev_run else self.trainer.checkpoint_callback  # type: ignore[attr-defined]
        if isinstance(saver, ModelCheckpoint) and saver.save_top_k and saver.dirpath and not saver.best_model_path:
            self.trainer.save_checkpoint(Path(saver.dirpath, "last.ckpt"))
        data = self.datamodule
        if self.trainer.limit_val_batches and isinstance(data, TwoDomains) and data.has_deployment_labels:
            show_every_rank_every_row(self.trainer)
            results = self.trainer.validate(self.model, datamodule=self.datamodule, verbose=False)
            if self.trainer.is_global_zero:
                print_scores(results)

    def test(self, verbose: bool, **kwargs: Any) -> None:
        results = getattr(self.trainer, str(self.subcommand))(verbose=False, **kwargs)
        if verbose and self.trainer.is_global_zero:
            print_scores(results)

    validate = test

    def before_test(self) -> None:
        if self.setting(self.config, "ckpt_path") is None:
            note_untrained()

    before_validate = before_predict = before_test
