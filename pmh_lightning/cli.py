"""The ``pmh`` command: LightningCLI's subcommands, and ``study``."""

import argparse
import re
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, NoReturn

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from pmh_lightning.callbacks import Baseline, GeometryMonitor, PMHCallback
from pmh_lightning.catalogue import print_tasks
from pmh_lightning.errors import PMHError, choices_hint
from pmh_lightning.estimate import Outlook, preflight
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.score_table import print_scores
from pmh_lightning.study import study
from pmh_lightning.study.experiment import Split
from pmh_lightning.study.runner import preflight_of_task
from pmh_lightning.study.scores import OverShifts

_COMMANDS = {
    "fit": "train a task, with PMH if its config has a pmh section",
    "validate": "score a checkpoint on the validation data",
    "test": "score a checkpoint on the test data",
    "predict": "run a checkpoint on the prediction data",
    "preflight": "say, before any training, whether PMH can work with a task's nuisance or a saved estimate",
    "study": "train every arm on several seeds, and say whether PMH helped",
    "tasks": "list the built-in tasks, with the data that each needs",
}
_SPECTRUM = "spectrum.png"
_PLOT_HELP = "Where the plot of the spectrum goes: a .png, .pdf or .svg file."
_EXTRAS = {
    "torchvision": "vision",
    "timm": "vision",
    "pandas": "vision",
    "pyarrow": "vision",
    "pycocotools": "vision",
    "torch_geometric": "graph",
    "transformers": "text",
    "peft": "text",
}
# What jsonargparse says at each level of a nested value, around the one line that names the cause.
_PARSER_BOILERPLATE = (
    "Does not validate against",
    "Errors:",
    "Expected a <class 'NoneType'>",
    "Given value",
    "Problem with given class_path",
    "Subtypes:",
)


@dataclass
class StudySection:
    """How ``pmh study`` judges this task.

    Args:
        shift: The deployment shift. By default, the data's own shifts, or else the nuisance that is trained against.
        over_shifts: Whether the mean or the worst score over the data's own shifts is the shifted score.
        score: The name under which the module logs the task's score.
        higher_is_better: Of the score. By default it follows from a usual name, such as accuracy or loss.
        baselines: Other methods to train as arms, by name.
        margin: The smallest gain in the score that counts, in the score's units.
        drift_margin: The smallest fall in drift that counts, as a share of the augment arm's drift.
        split: The data that is scored. Choose settings on val, with its score's name.
    """

    shift: Nuisance | None = None
    over_shifts: OverShifts = "mean"
    score: str | None = None
    higher_is_better: bool | None = None
    baselines: dict[str, Baseline] | None = None
    margin: float = 0.01
    drift_margin: float = 0.1
    split: Split = "test"


def main(argv: Sequence[str] | None = None) -> None:
    """A mistake in the arguments, the config or the data ends the command with one message and no traceback."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        command = _command_parser().parse_args(arguments[:1]).command
        if command == "preflight" and arguments[1:2] and arguments[1].lower().endswith(".safetensors"):
            _preflight_of_file(arguments[1:])
        elif command == "preflight":
            _PreflightCLI(_with_config(arguments[1:])).run_preflight()
        elif command == "tasks":
            print_tasks(_built_in_configs(), arguments[1:])
        elif command == "study":
            _StudyCLI(_with_config(arguments[1:])).run_study()
        else:
            _CLI([command, *_with_config(arguments[1:])])
    except Exception as error:
        message = _plain_message(error)
        if message is None:
            raise
        print(f"pmh: error: {message}", file=sys.stderr)
        raise SystemExit(2) from None


def _command_parser() -> argparse.ArgumentParser:
    commands = "\n".join(f"  {name:<11}{purpose}" for name, purpose in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        "pmh",
        usage="pmh COMMAND TASK_OR_CONFIG [options]",
        description=f"commands:\n{commands}\n\ntasks: {', '.join(_built_in_configs())}",
        epilog="example: pmh study digits --out runs/digits\nA command's options: pmh COMMAND --help",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="one of the commands above")
    return parser


def _built_in_configs() -> dict[str, str]:
    files = sorted(resources.files("pmh_tasks.configs").iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".yaml"): str(file) for file in files if file.name.endswith(".yaml")}


def _with_config(arguments: list[str]) -> list[str]:
    """A leading task name or path stands for ``--config`` with that file."""
    tasks = _built_in_configs()
    if not arguments:
        raise PMHError(f"name a task or a config file. {choices_hint('', tasks)}")
    name, *rest = arguments
    if name.startswith("-"):
        return arguments
    path = Path(tasks.get(name.lower(), name)).expanduser()
    if not path.is_file():
        raise PMHError(f"{name!r} is neither a task nor a config file. {choices_hint(name, tasks)}")
    if not path.read_bytes().strip():
        raise PMHError(f"{path} is empty. For a config to start from, run: pmh fit digits --print_config")
    return ["--config", str(path), *rest]


def _plain_message(error: BaseException | None) -> str | None:
    """jsonargparse wraps what a constructor raises, so the causes are searched too."""
    while error is not None:
        if isinstance(error, PMHError | OSError | MisconfigurationException) or _is_lightnings_complaint(error):
            # From a loader's worker, the message comes at the end of a traceback.
            return str(error).rpartition(f"{PMHError.__module__}.PMHError: ")[2].strip()
        if isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS:
            return _missing_extra(error.name)
        error = error.__cause__
    return None


def _is_lightnings_complaint(error: BaseException) -> bool:
    """What Lightning itself raises is about its settings. What passes through it needs its traceback."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    origin = frames[-1].f_globals.get("__name__", "") if frames else ""
    return isinstance(error, ValueError | RuntimeError) and origin.startswith("lightning.")


def _missing_extra(module: str) -> str:
    return f'this task needs {module}. In the checkout, run: pip install ".[{_EXTRAS[module]}]"'


def _hyperparameters(path: str | Path) -> dict[str, Any]:
    try:
        checkpoint = torch.load(path, map_location="meta", weights_only=True)
        checkpoint["state_dict"]
        return checkpoint.get("hyper_parameters", {})
    except Exception as error:  # a file of another kind can fail in any way
        raise PMHError(
            f"ckpt_path: {path} is not a Lightning checkpoint that loads with weights_only=True "
            f"({type(error).__name__}). Give a .ckpt file that pmh fit wrote."
        ) from None


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Without the usage, which lists a hundred options above the one line that matters."""
        if not self.exit_on_error:
            super().error(message, ex)
        missing = next((module for module in _EXTRAS if re.search(rf"No module named '{module}\b", message)), None)
        lines = [line.strip(" -") for line in message.splitlines()]
        cause = " ".join(dict.fromkeys(line for line in lines if not line.startswith(_PARSER_BOILERPLATE)))
        raise PMHError(cause if missing is None else _missing_extra(missing)) from None


class _CLI(LightningCLI):
    _prog = "pmh"

    def __init__(self, arguments: list[str], **options: Any) -> None:
        self._arguments = arguments
        super().__init__(
            parser_class=_Parser,
            parser_kwargs={"prog": self._prog},
            seed_everything_default=options.pop("seed_everything_default", 0),
            save_config_kwargs={"overwrite": True},
            auto_configure_optimizers=False,
            **options,
        )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(self._arguments)  # passed as `args`, they would be warned of beside sys.argv

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--pmh", type=PMHCallback | None, help="The arguments of PMHCallback; null to do without.")
        parser.add_argument("--monitor", type=GeometryMonitor | None, help="The arguments of GeometryMonitor, or null.")
        parser.add_class_arguments(StudySection, "study")

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given = self._get(self.config_init, "trainer.callbacks") or []
        ours = [callback for key in ("pmh", "monitor") if (callback := self._get(self.config_init, key)) is not None]
        kwargs["callbacks"] = (given if isinstance(given, list) else [given]) + ours
        if self.subcommand == "predict":  # so that the predictions are whole and in the data's order
            kwargs |= {"devices": 1, "num_nodes": 1, "strategy": "auto"}
        return super().instantiate_trainer(**kwargs)

    def _parse_ckpt_path(self) -> None:
        command = self.config.get("subcommand")
        path = self.config.get(f"{command}.ckpt_path")
        saved = _hyperparameters(path) if path is not None and Path(path).exists() else {}
        if saved and "_class_path" not in saved:  # as a study's, which are those of the config's class
            model = {"class_path": self.config.get(f"{command}.model.class_path"), "dict_kwargs": saved}
            self.config = self.parser.parse_object({command: {"model": model}}, self.config)
        else:
            super()._parse_ckpt_path()

    def test(self, verbose: bool, **kwargs: Any) -> None:
        results = getattr(self.trainer, str(self.subcommand))(verbose=False, **kwargs)
        if verbose:
            print_scores(results)

    validate = test

    def predict(self, **kwargs: Any) -> None:
        predictions = self.trainer.predict(**kwargs)
        if predictions is not None:
            path = Path(self.trainer.log_dir or ".", "predictions.pt")
            torch.save(predictions, path)
            print(f"Wrote {path}")

    def before_test(self) -> None:
        if self._get(self.config, "ckpt_path") is None:
            print("pmh: no --ckpt_path was given, so the weights are untrained.", file=sys.stderr)

    before_validate = before_predict = before_test


class _FactoryCLI(_CLI):
    """For commands that make a new model and new data for each run."""

    def __init__(self, arguments: list[str]) -> None:
        super().__init__(arguments, run=False, seed_everything_default=False, load_from_checkpoint_support=False)

    def _set_seed(self) -> None:
        """Each run sets its own."""

    def instantiate_classes(self) -> None:
        """Each run makes its own."""

    def _task(self) -> dict[str, Any]:
        if self.config.pmh is None:
            raise PMHError(f"pmh: {self._prog} needs a pmh section in its config, with at least a nuisance.")
        callback = self._make("pmh")
        pmh = {
            name: value
            for name, value in self.config.pmh.init_args.items()
            if name.partition(".")[0] not in ("nuisance", "arm", "signal")
        }
        if self.config.pmh.init_args.signal is not None:
            pmh["signal"] = callback._arm.given_signal
        defaults = self.parser.get_defaults().trainer
        return {
            "module": lambda: self._make("model"),
            "data": lambda: self._make("data"),
            "nuisance": callback.nuisance,
            "pmh": pmh,
            "trainer": {
                name: value for name, value in vars(self._make("trainer")).items() if value != defaults.get(name)
            },
        }

    def _make(self, section: str) -> Any:
        config = self.config.clone()
        for other in (
            "model",
            "data",
            "pmh",
            "monitor",
            "study.shift",
            "study.baselines",
            "trainer.callbacks",
            "trainer.logger",
        ):
            if other.partition(".")[0] != section:
                config[other] = None
        return self.parser.instantiate_classes(config).get(section)


class _StudyCLI(_FactoryCLI):
    _prog = "pmh study"

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--out", type=str, required=True, help="The study's folder.")
        parser.add_argument("--seeds", type=int, default=5, help="How many seeds.")
        parser.add_argument("--arms", type=str, nargs="+", help="Which arms. By default, all.")

    def run_study(self) -> None:
        arms = self.config.arms and [
            a.strip().lower() for given in self.config.arms for a in given.split(",") if a.strip()
        ]
        study(**self._task(), out=self.config.out, seeds=self.config.seeds, arms=arms, **vars(self._make("study")))


class _PreflightCLI(_FactoryCLI):
    _prog = "pmh preflight"

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--plot", type=str, default=_SPECTRUM, help=_PLOT_HELP)

    def run_preflight(self) -> None:
        _show(preflight_of_task(**self._task()), self.config.plot)


def _preflight_of_file(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("pmh preflight")
    parser.add_argument("estimate", help="A file that a nuisance's save wrote.")
    parser.add_argument("--data", help="Training rows with their labels: a .npz file of x and y.")
    parser.add_argument("--shifted", help="Deployment rows with their labels, likewise.")
    parser.add_argument("--plot", default=_SPECTRUM, help=_PLOT_HELP)
    given = parser.parse_args(arguments)
    _show(preflight(Nuisance.load(given.estimate), given.data, shifted=given.shifted), given.plot)


def _show(outlook: Outlook, plot: str) -> None:
    print(outlook)
    if outlook.spectra:
        (path := Path(plot).expanduser()).parent.mkdir(parents=True, exist_ok=True)
        try:
            outlook.plot().savefig(path, dpi=150)
        except ValueError as error:
            raise PMHError(f"plot: {error}") from None
        print(f"Wrote {path}")
