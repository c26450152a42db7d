"""``pmh COMMAND SOURCE DEPLOYMENT`` stands for the task ``tables`` or ``folders`` on those two paths."""

import json
from collections.abc import Container
from pathlib import Path

from pmh_lightning.errors import PMHError

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_SHORT_OPTIONS = {
    "--label": "--data.label",
    "--task": "--data.task",
    "--id": "--data.id",
    "--backbone": "--model.network",
}
_FROM_PAIRS = [
    f"--pmh.nuisance.init_args.{setting}"
    for setting in ("method=pairs", "source=source_pairs", "target=deployment_pairs", "options={}")
]


def with_own_data(arguments: list[str], tasks: Container[str]) -> list[str]:
    if len(arguments) < 2 or any(argument.startswith("-") for argument in arguments[:2]):
        return arguments
    source, deployment = (Path(argument).expanduser() for argument in arguments[:2])
    if source.suffix.lower() in _CONFIG_SUFFIXES or (arguments[0].lower() in tasks and not source.exists()):
        return arguments
    for name, path in (("source", source), ("deployment", deployment)):
        if not path.exists():
            raise PMHError(f"the {name}, {path}, does not exist. Give two image folders, or two tables.")
    if source.is_dir() != deployment.is_dir():
        raise PMHError(
            f"one of {source} and {deployment} is a folder and one is a file. Give two image folders, or two tables."
        )
    paired, rest = _with_pairs(arguments[2:], source.is_dir())
    options = [_SHORT_OPTIONS.get(name, name) + sign + value for name, sign, value in (a.partition("=") for a in rest)]
    paths = [f"--data.source={source.absolute()}", f"--data.deployment={deployment.absolute()}"]
    return ["folders" if source.is_dir() else "tables", *paths, *paired, *options]


def _with_pairs(arguments: list[str], of_folders: bool) -> tuple[list[str], list[str]]:
    """The options that ``--pairs A B`` stands for, and the other arguments."""
    if "--pairs" not in arguments:
        return [], arguments
    at = arguments.index("--pairs")
    given = [Path(name).expanduser() for name in arguments[at + 1 : at + 3] if not name.startswith("-")]
    kind = "folders" if of_folders else "tables"
    advice = (
        f"Give two {kind} of the same samples, as the source and as the deployment measure them, as in `--pairs A B`."
    )
    if len(given) != 2:
        raise PMHError(f"`pairs`: got {len(given)} paths. {advice}")
    for path in given:
        if not path.exists() or path.is_dir() != of_folders:
            raise PMHError(f"`pairs`: {path} {'is of another kind' if path.exists() else 'does not exist'}. {advice}")
    paths = json.dumps([str(path.absolute()) for path in given], ensure_ascii=False)
    return [f"--data.pairs={paths}", *_FROM_PAIRS], arguments[:at] + arguments[at + 3 :]
