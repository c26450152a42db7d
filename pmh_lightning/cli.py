"""The ``pmh`` command: LightningCLI's subcommands, and ``study``."""

import argparse
import copy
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

from pmh_lightning.callbacks import GeometryMonitor, PMHCallback
from pmh_lightning.errors import PMHError, choices_hint
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.nuisance.controls import ARMS
from pmh_lightning.study import study
from pmh_lightning.study.experiment import Split
from pmh_lightning.study.scores import OverShifts

_COMMANDS = {
    "fit": "train a task, with PMH if its config has a pmh section",
    "validate": "score a checkpoint on the validation data",
    "test": "score a checkpoint on the test data",
    "predict": "run a checkpoint on the prediction data",
    "study": "train every arm on several seeds, and say whether PMH helped",
}
_EXTRAS = {
    "torchvision": "vision",
    "timm": "vision",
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
        margin: The smallest gain in the score that counts, in the score's units.
        drift_margin: The smallest fall in drift that counts, as a share of the augment arm's drift.
        split: The data that is scored. Choose settings on val, with its score's name.
    """

    shift: Nuisance | None = None
    over_shifts: OverShifts = "mean"
    score: str | None = None
    higher_is_better: bool | None = None
    margin: float = 0.01
    drift_margin: float = 0.1
    split: Split = "test"


def main(argv: Sequence[str] | None = None) -> None:
    """A mistake in the arguments, the config or the data ends the command with one message and no traceback."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        command = _command_parser().parse_args(arguments[:1]).command
        rest = _with_config(arguments[1:])
        if command == "study":
            _StudyCLI(rest).run_study()
        else:
            _CLI([command, *rest])
    except Exception as error:
        message = _plain_message(error)
        if message is None:
            raise
        print(f"pmh: error: {message}", file=sys.stderr)
        raise SystemExit(2) from None


def _command_parser() -> argparse.ArgumentParser:
    commands = "\n".join(f"  {name:<10}{purpose}" for name, purpose in _COMMANDS.items())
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
            return str(error)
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


def _require_checkpoint(path: str | Path) -> None:
    try:
        torch.load(path, map_location="meta", weights_only=True)["state_dict"]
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
    def __init__(self, arguments: list[str], **options: Any) -> None:
        self._arguments = arguments
        super().__init__(
            parser_class=_Parser,
            parser_kwargs={"prog": "pmh" if options.get("run", True) else "pmh study"},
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
        path = self.config.get(f"{self.config.get('subcommand')}.ckpt_path")
        if path is not None and Path(path).exists():
            _require_checkpoint(path)
        super()._parse_ckpt_path()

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


class _StudyCLI(_CLI):
    def __init__(self, arguments: list[str]) -> None:
        super().__init__(arguments, run=False, seed_everything_default=False, load_from_checkpoint_support=False)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--out", type=str, required=True, help="The study's folder.")
        parser.add_argument("--seeds", type=int, default=5, help="How many seeds.")
        parser.add_argument("--arms", type=str, nargs="+", default=list(ARMS), help="Which arms.")

    def _set_seed(self) -> None:
        """Each run sets its own."""

    def instantiate_classes(self) -> None:
        """Each run makes its own."""

    def run_study(self) -> None:
        if self.config.pmh is None:
            raise PMHError("pmh: a study needs a pmh section in its config, with at least a nuisance.")
        pmh_config = copy.deepcopy(self.config.pmh.init_args.as_dict())
        callback = self._make("pmh")
        pmh = {name: value for name, value in pmh_config.items() if name not in ("nuisance", "arm")}
        defaults = self.parser.get_defaults().trainer
        trainer = {name: value for name, value in vars(self._make("trainer")).items() if value != defaults.get(name)}
        study(
            lambda: self._make("model"),
            lambda: self._make("data"),
            callback.nuisance,
            out=self.config.out,
            seeds=self.config.seeds,
            arms=[arm.strip().lower() for given in self.config.arms for arm in given.split(",") if arm.strip()],
            pmh=pmh,
            trainer=trainer,
            **vars(self._make("study")),
        )

    def _make(self, section: str) -> Any:
        config = self.config.clone()
        for other in {"model", "data", "pmh", "monitor", "study.shift", "trainer.callbacks", "trainer.logger"}:
            if other.partition(".")[0] != section:
                config[other] = None
        return self.parser.instantiate_classes(config).get(section)
