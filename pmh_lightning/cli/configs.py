"""The built-in configs, by the name of their task, and the reading of any config file."""

import json
import re
from importlib import resources
from pathlib import Path

import yaml

from pmh_lightning._storage.migrations.configs import todays_config
from pmh_lightning.errors import PMHError


def built_in_configs() -> dict[str, str]:
    files = sorted(resources.files("pmh_tasks.configs").iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".yaml"): str(file) for file in files if file.name.endswith(".yaml")}


def authors_configs() -> dict[str, str]:
    """By task, the file that turns its config into the PMH authors' recipe."""
    files = sorted(resources.files("pmh_tasks.configs").joinpath("authors").iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".yaml"): str(file) for file in files}


def for_parser(path: Path) -> str:
    """The file's path or, if an earlier release wrote what has changed since, its content in today's form."""
    sections(path)
    try:
        content = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError:  # a tag that only the parser's own loader knows
        return str(path)
    return str(path) if todays_config(content) == content else json.dumps(todays_config(content))


def sections(path: Path) -> set[str]:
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
        name = str(key.value)
        if name in lines and name != "<<":
            raise PMHError(
                f"{path} has {name!r} twice, on lines {lines[name]} and {key.start_mark.line + 1}. Join the two into "
                "one."
            )
        lines[name] = key.start_mark.line + 1
        _require_distinct_keys(path, value)
