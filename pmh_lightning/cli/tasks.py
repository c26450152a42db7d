"""``pmh tasks``. It reads the comments that open each config, and so imports no task and needs no extra."""

from pathlib import Path

from pmh_lightning.cli.configs import authors_configs, built_in_configs
from pmh_lightning.cli.parser import Parser

_DATA = "# data:"


def run(command: str, arguments: list[str]) -> None:
    Parser(prog="pmh tasks", description="Lists the built-in tasks.").parse_args(arguments)
    configs = built_in_configs()
    width = max(map(len, configs)) + 2
    for name, path in configs.items():
        purpose, data = Path(path).read_text(encoding="utf-8").splitlines()[:2]
        print(f"{name:<{width}}{purpose.removeprefix('# ')}")
        if data.startswith(_DATA):
            print(f"{'':<{width}}{data.removeprefix('# ')}")
    print("\nRun one with: pmh study NAME --out DIR [--data.root DIR]")
    print(f"`--recipe authors` gives the PMH authors' method for {', '.join(authors_configs())}.")
