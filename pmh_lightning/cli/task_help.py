"""The help for the options that belong to a config's classes, which jsonargparse shows only when asked one by one."""

import argparse
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from pmh_lightning.callbacks import GeometryMonitor, PMHCallback
from pmh_lightning.cli.configs import built_in_configs
from pmh_lightning.cli.parser import Parser
from pmh_lightning.cli.task_options import TaskParser
from pmh_lightning.study.tuning import Tuning


class TaskParserWithHelp(TaskParser):
    def format_help(self, *args: Any, **kwargs: Any) -> str:
        usual = super().format_help(*args, **kwargs)
        if "--pmh " not in usual:  # a parser of one class, or of the subcommands
            return usual
        shared = {"pmh": PMHCallback, "monitor": GeometryMonitor, "study.tune": Tuning}
        return "\n".join([usual, *(_options_of(kind, key) for key, kind in shared.items()), *self._of_tasks()])

    def _of_tasks(self) -> Iterator[str]:
        """Of the task that was named or, if none was, of a user's own tables and folders."""
        tasks = [self.classes]
        if not any(self.classes.values()):
            configs = [yaml.safe_load(Path(built_in_configs()[name]).read_bytes()) for name in ("tables", "folders")]
            tasks = [{key: config[key]["class_path"] for key in ("model", "data")} for config in configs]
        for classes in tasks:
            for key, path in classes.items():
                try:
                    yield _options_of(pkgutil.resolve_name(path), key) if path else ""
                except ImportError as error:
                    yield f"The options of {path} are shown once {error.name} is installed.\n"


def _options_of(kind: Any, key: str) -> str:
    parser = Parser(add_help=False, usage=argparse.SUPPRESS)
    add = parser.add_class_arguments if isinstance(kind, type) else parser.add_function_arguments
    add(kind, key, fail_untyped=False)
    return parser.format_help()
