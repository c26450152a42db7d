"""The built-in configs, by the name of their task."""

from importlib import resources
from pathlib import Path

from pmh_lightning.errors import PMHError, choices_hint


def built_in_configs() -> dict[str, str]:
    files = sorted(resources.files("pmh_tasks.configs").iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".yaml"): str(file) for file in files if file.name.endswith(".yaml")}


def with_config(arguments: list[str]) -> list[str]:
    """A leading task name or path stands for ``--config`` with that file."""
    tasks = built_in_configs()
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
