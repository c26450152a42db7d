"""The ``pmh`` command. Each subcommand's module has a ``run(command, arguments)``."""

import importlib
import sys
from argparse import RawDescriptionHelpFormatter
from collections.abc import Sequence

from jsonargparse import DefaultHelpFormatter

from pmh_lightning.cli.configs import built_in_configs
from pmh_lightning.cli.messages import plain_message, stopping_signal, threads_quiet_about_room
from pmh_lightning.cli.parser import Parser

__all__ = ["main"]

#: The module of each, and what it does.
_COMMANDS = {
    "fit": ("base", "train a task, with PMH if its config has a pmh section"),
    "validate": ("base", "score a checkpoint on the validation data"),
    "test": ("base", "score a checkpoint on the test data"),
    "predict": ("predict", "write the predictions of an exported model, or of a task's checkpoint"),
    "preflight": ("preflight", "say, before training, whether PMH can work with a task's nuisance or a saved estimate"),
    "study": ("study", "train PMH and its alternatives on several seeds, and say whether PMH helped"),
    "export": ("export", "write a study's recommended model"),
    "diagnose": ("diagnose", "find where trained checkpoints are fragile, with no training"),
    "report": (
        "report",
        "save the figures of a study or a diagnosis as PNG or PDF, and its tables as Markdown or LaTeX",
    ),
    "audit": ("audit", "set finished studies beside the published figures and orderings"),
    "reproduce": ("reproduce", "run every task whose data is present, then the audit"),
    "adapt": ("adapt", "fit an adapter that makes a frozen encoder's features hold still, or compare adapters"),
    "tasks": ("tasks", "list the built-in tasks, with the data that each needs"),
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run the ``pmh`` command.

    Args:
        argv: The arguments after ``pmh``. By default they are those of the process.

    Raises:
        SystemExit: With status 2 after a mistake in the arguments, the config or the data, which is printed as one
            message with no traceback. A stop by a signal gives 128 plus its number.

    Example:
        >>> main(["tasks"])  # doctest: +ELLIPSIS
        chestxray ...
    """
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        command = _command_parser().parse_args(arguments[:1]).command
        with threads_quiet_about_room():
            importlib.import_module(f"{__name__}.{_COMMANDS[command][0]}").run(command, arguments[1:])
    except (KeyboardInterrupt, SystemExit) as stop:
        number = stopping_signal(stop)
        if number is None:
            raise
        print("pmh: stopped. What was finished is kept, and the same command can be run again.", file=sys.stderr)
        raise SystemExit(128 + number) from None
    except Exception as error:
        message = plain_message(error)
        if message is None:
            raise
        print(f"pmh: error: {message}", file=sys.stderr)
        raise SystemExit(2) from None


class _LinesKept(DefaultHelpFormatter, RawDescriptionHelpFormatter):
    """The lists of commands and examples keep their layout."""


def _command_parser() -> Parser:
    commands = "\n".join(f"  {name:<11}{purpose}" for name, (_, purpose) in _COMMANDS.items())
    parser = Parser(
        prog="pmh",
        usage="pmh COMMAND TASK_OR_CONFIG [options]",
        description=f"commands:\n{commands}\n\ntasks: {', '.join(built_in_configs())}",
        epilog="examples:\n  pmh study digits --out runs/digits\n"
        "  pmh study labelled.csv deployment.csv --label COLUMN --out runs/mine\n"
        "  pmh export runs/mine --out model\n"
        "  pmh predict model new_rows.csv --out predictions.csv\n\n"
        "A command's options: pmh COMMAND --help",
        formatter_class=_LinesKept,
    )
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="one of the commands above")
    return parser
