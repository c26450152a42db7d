"""``pmh tasks``. It reads the comments that open each config, and so imports no task and needs no extra."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

_DATA = "# data:"


def print_tasks(configs: Mapping[str, str], arguments: Sequence[str]) -> None:
    argparse.ArgumentParser("pmh tasks", description="Lists the built-in tasks.").parse_args(arguments)
    width = max(map(len, configs)) + 2
    for name, path in configs.items():
        purpose, data = Path(path).read_text(encoding="utf-8").splitlines()[:2]
        print(f"{name:<{width}}{purpose.removeprefix('# ')}")
        if data.startswith(_DATA):
            print(f"{'':<{width}}{data.removeprefix('# ')}")
    print("\nRun one with: pmh study NAME --out DIR [--data.root DIR]")
