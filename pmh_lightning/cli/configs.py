"""The built-in configs, by the name of their task."""

import argparse
import re
from importlib import resources
from pathlib import Path

import yaml

from pmh_lightning.cli.own_data import with_own_data
from pmh_lightning.cli.released import as_it_began
from pmh_lightning.errors import PMHError, choices_hint


def built_in_configs() -> dict[str, str]:
    files = sorted(resources.files("pmh_tasks.configs").iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".yaml"): str(file) for file in files if file.name.endswith(".yaml")}


def authors_configs() -> dict[str, str]:
    """By task, the file that turns its config into the PMH authors' recipe."""
    files = sorted(resources.files("pmh_tasks.configs").joinpath("authors").iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".yaml"): str(file) for file in files}


def with_config(arguments: list[str], adapts: bool = False) -> list[str]:
    """A leading task name or path stands for ``--config`` with that file. ``adapts`` is set by ``pmh adapt``."""
    return _with_task(_with_recipe(arguments), adapts)


def _with_recipe(arguments: list[str]) -> list[str]:
    """``--recipe authors`` stands for a second config, which comes straight after the task's, so that options win."""
    finder = argparse.ArgumentParser("pmh", add_help=False, allow_abbrev=False)
    finder.add_argument("--recipe", type=str.lower, choices=["default", "authors"], default="default")
    found, others = finder.parse_known_args(arguments)
    if found.recipe == "default":
        return others
    recipes, task = authors_configs(), "".join(others[:1]).lower()
    if task not in recipes:
        raise PMHError(f"`--recipe authors`: the authors have no recipe for {task!r}. {choices_hint(task, recipes)}")
    return [others[0], "--config", recipes[task], *others[1:]]


def _with_task(arguments: list[str], adapts: bool) -> list[str]:
    tasks = built_in_configs()
    if not arguments:
        raise PMHError(f"no task was given. Name a task or a config file. {choices_hint('', tasks)}")
    if arguments[0] in ("--config", "-c") and arguments[1:] and Path(arguments[1]).expanduser().is_file():
        _sections(Path(arguments[1]).expanduser())
        return arguments if adapts else as_it_began("", arguments[1], arguments[2:])
    name, *rest = arguments if adapts else with_own_data(arguments, tasks)
    if name.startswith("-"):
        return arguments
    path = Path(tasks.get(name.lower(), name)).expanduser()
    if not path.is_file():
        raise PMHError(f"{name!r} is neither a task nor a config file. {choices_hint(name, tasks)}")
    sections = _sections(path) & {"encoder", "model"}
    if sections == {"encoder"} and not adapts:
        raise PMHError(f"{name} has a frozen encoder, and no model to train. Run `pmh adapt {name} --out DIR`.")
    if sections == {"model"} and adapts:
        raise PMHError(
            f"{name} trains a model, and has no frozen encoder. Run `pmh fit` on it, or try `pmh adapt stl10`."
        )
    return ["--config", str(path), *rest] if adapts else as_it_began(name, str(path), rest)


def _sections(path: Path) -> set[str]:
    """The top-level keys. A file that is not sound YAML is refused with its line."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        _require_plain_spaces(path, text)
        root = yaml.compose(text, yaml.SafeLoader)
    except UnicodeDecodeError:
        raise PMHError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        if isinstance(error, yaml.scanner.ScannerError):  # whose problem shows only on a later line
            mark = error.context_mark or mark
        where, problem = f", line {mark.line + 1}" if mark else "", getattr(error, "problem", "an invalid character")
        raise PMHError(
            f"{path}{where}: {problem}. Write 'key: value', indent with spaces, and put Windows paths in single quotes."
        ) from None
    if not isinstance(root, yaml.MappingNode):
        state = "is empty" if root is None else "has no sections such as 'model:'"
        raise PMHError(f"{path} {state}. For a config to start from, run `pmh fit digits --print_config`.")
    _require_distinct_keys(path, root)
    return {key.value for key, _ in root.value}


def _require_plain_spaces(path: Path, text: str) -> None:
    """Text that is copied from a page may hold spaces that YAML takes for letters."""
    for number, line in enumerate(text.splitlines(), start=1):
        if re.match(r"[ -]*(\w+: *)?\xa0", line):
            raise PMHError(f"{path}, line {number}: it has a no-break space, as copied text may. Type the space again.")


def _require_distinct_keys(path: Path, node: yaml.Node) -> None:
    """YAML would keep the last in silence, and so drop a whole section."""
    lines: dict[str, int] = {}
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        if (name := str(key.value)) in lines and name != "<<":
            raise PMHError(
                f"{path} has {name!r} twice, on lines {lines[name]} and {key.start_mark.line + 1}. Join the two into "
                "one."
            )
        lines[name] = key.start_mark.line + 1
        _require_distinct_keys(path, value)
