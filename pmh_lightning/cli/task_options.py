"""The arguments that choose a task, and the short forms of its options. Each stands for a piece of config."""

import argparse
import inspect
import json
import os
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jsonargparse import ActionConfigFile, Namespace
from lightning.pytorch.cli import LightningArgumentParser

from pmh_lightning.cli.configs import authors_configs, built_in_configs, for_parser, sections
from pmh_lightning.cli.parser import Parser
from pmh_lightning.errors import PMHError, choices_hint

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
#: By short form, the section and the argument that it stands for, and its help.
_SHORT_FORMS = {
    "--label": ("data", "label", "For tables, the column that holds the class or the quantity."),
    "--task": ("data", "task", "For tables, classification or regression. By default it follows from the label."),
    "--id": ("data", "id", "For tables, the column that names each row."),
    "--backbone": ("model", "network", "For image folders, the name of a timm model, such as resnet18."),
}
_ADVICE_ON_PAIRS = "of the same samples, as the source and as the deployment measure them, as in `--pairs A B`"


class TaskParser(Parser, LightningArgumentParser):
    """Options take effect in their order, so those after the task win over its config.

    Attributes:
        task: The built-in task that was named, if one was.
        recipe: Whose recipe of it is used.
        classes: The paths of the model's and the data's classes so far, for the help.
    """

    task: str | None = None
    recipe = "default"
    classes: dict[str, str]

    def add_config_option(self) -> None:
        self._config_option = self.add_argument(
            "-c", "--config", action=_ConfigFile, help="A YAML config file. Later options win over it."
        )
        self.classes = {}

    def add_task_argument(self, action: type["NamedTask"], description: str) -> None:
        self.add_argument(
            "inputs", nargs="*", action=action, default=argparse.SUPPRESS, metavar="TASK", help=description
        )

    def add_short_forms(self) -> None:
        hidden: dict[str, Any] = {"default": argparse.SUPPRESS}  # they leave no key of their own in the config
        for option, (section, name, description) in _SHORT_FORMS.items():
            described = f"{description} It is short for --{section}.{name}."
            self.add_argument(option, action=_ShortForm, help=described, **hidden)
        self.add_argument(
            "--pairs",
            action=_Pairs,
            nargs="+",
            metavar="PATH",
            help=f"Two tables or folders {_ADVICE_ON_PAIRS}.",
            **hidden,
        )
        self.add_argument(
            "--recipe",
            action=_Recipe,
            metavar="{default,authors}",
            help="Whether a built-in task is trained by our defaults or by the PMH authors' method.",
            **hidden,
        )

    def takes(self, section: str, name: str) -> bool:
        """Whether the class of the model or of the data has this argument."""
        path = self.classes.get(section)
        return path is not None and name in inspect.signature(pkgutil.resolve_name(path)).parameters

    def apply(self, namespace: Namespace, config: Path | dict[str, Any]) -> None:
        self._config_option(self, namespace, str(config) if isinstance(config, Path) else json.dumps(config))


class RecipeChanged(Exception):
    """The recipe lies between the task and every option, so the arguments must be parsed again once it is known."""


class NamedTask(argparse.Action):
    """A built-in task or a config file, which must have this ``section``."""

    section = "model"

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if values:
            self.choose(parser, namespace, list(values))

    def choose(self, parser: TaskParser, namespace: Namespace, values: list[str]) -> None:
        name, *others = values
        tasks = built_in_configs()
        path = Path(tasks.get(name.lower(), name)).expanduser()
        if not path.is_file():
            raise PMHError(f"{name!r} is neither a task nor a config file. {choices_hint(name, tasks)}")
        if others:
            raise PMHError(
                f"{others[0]!r} is no option. After the task, give options such as `--trainer.max_epochs 5`."
            )
        found = sections(path) & {"encoder", "model"}
        if found == {"encoder"} and self.section == "model":
            raise PMHError(f"{name} has a frozen encoder, and no model to train. Run `pmh adapt {name} --out DIR`.")
        if found == {"model"} and self.section == "encoder":
            raise PMHError(
                f"{name} trains a model, and has no frozen encoder. Run `pmh fit` on it, or try `pmh adapt stl10`."
            )
        parser.task = name.lower()
        parser.apply(namespace, path)
        if parser.recipe == "authors":
            parser.apply(namespace, Path(authors_configs()[parser.task]))


class TaskOrOwnData(NamedTask):
    """Two paths stand for the task ``tables`` or ``folders`` on a source and a deployment."""

    def choose(self, parser: TaskParser, namespace: Namespace, values: list[str]) -> None:
        source = Path(values[0]).expanduser()
        is_task = values[0].lower() in built_in_configs() and not source.exists()
        if len(values) == 1 or is_task or source.suffix.lower() in _CONFIG_SUFFIXES:
            super().choose(parser, namespace, values)
            return
        deployment = Path(values[1]).expanduser()
        for name, path in (("source", source), ("deployment", deployment)):
            if not path.exists():
                raise PMHError(f"the {name}, {path}, does not exist. Give two image folders, or two tables.")
        if source.is_dir() != deployment.is_dir():
            raise PMHError(
                f"one of {source} and {deployment} is a folder and one is a file. Give two image folders, or "
                "two tables."
            )
        super().choose(parser, namespace, ["folders" if source.is_dir() else "tables", *values[2:]])
        paths = {"source": str(source.absolute()), "deployment": str(deployment.absolute())}
        parser.apply(namespace, {"data": {"init_args": paths}})


def require_task(arguments: Sequence[str]) -> None:
    if not arguments:
        raise PMHError(f"no task was given. Name a task or a config file. {choices_hint('', built_in_configs())}")


class _ConfigFile(ActionConfigFile):
    def __call__(self, parser: Any, cfg: Any, values: Any, option_string: str | None = None) -> None:
        path = os.path.expanduser(values)  # noqa: PTH111 (it may be a whole config, too long for a Path)
        super().__call__(parser, cfg, for_parser(Path(path)) if os.path.isfile(path) else values)  # noqa: PTH113
        parser.classes = {section: cfg.get(f"{section}.class_path") for section in ("model", "data")}


class _ShortForm(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        section, name, _ = _SHORT_FORMS[self.option_strings[0]]
        if not parser.takes(section, name):
            kind = "tables" if section == "data" else "image folders"
            raise PMHError(f"`{self.option_strings[0]}` is for a task of {kind}, which must come before it.")
        parser.apply(namespace, {section: {"init_args": {name: values}}})


class _Pairs(argparse.Action):
    """The nuisance is then estimated from them, unless the user has chosen another than the task's."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        paths = [Path(name).expanduser() for name in values]
        of_folders = Path(namespace.get("data.init_args.source") or paths[0]).is_dir()
        advice = f"Give two {'folders' if of_folders else 'tables'} {_ADVICE_ON_PAIRS}."
        if len(paths) != 2:
            raise PMHError(f"`pairs`: got {len(paths)} paths. {advice}")
        for path in paths:
            if not path.exists() or path.is_dir() != of_folders:
                raise PMHError(
                    f"`pairs`: {path} {'is of another kind' if path.exists() else 'does not exist'}. {advice}"
                )
        parser.apply(namespace, {"data": {"init_args": {"pairs": [str(path.absolute()) for path in paths]}}})
        estimate = {"method": "pairs", "source": "source_pairs", "target": "deployment_pairs"}
        if namespace.get("pmh.init_args.nuisance.init_args.method") == "domains":
            parser.apply(namespace, {"pmh": {"init_args": {"nuisance": {"init_args": estimate}}}})
        elif of_folders and namespace.get("pmh") and namespace.get("pmh.init_args.nuisance") is None:
            nuisance = {"class_path": "pmh_lightning.estimate.Estimated", "init_args": estimate}
            parser.apply(namespace, {"pmh": {"init_args": {"nuisance": nuisance, "unlabelled": None}}})


class _Recipe(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        recipe, recipes = values.lower(), authors_configs()
        if recipe not in ("default", "authors"):
            raise PMHError(f"`--recipe`: {values!r} is not known. {choices_hint(values, ['default', 'authors'])}")
        if recipe == "authors" and parser.task not in recipes:
            hint = choices_hint(parser.task, recipes)
            raise PMHError(f"`--recipe authors`: the authors have no recipe for {parser.task or ''!r}. {hint}")
        if recipe == "authors" and parser.recipe != recipe:
            parser.recipe = recipe
            raise RecipeChanged
