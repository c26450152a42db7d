"""Runs each task at the size that its file in ``sizes/`` gives, and keeps the figures in ``results/``.

A task that has a recipe of the authors runs with that too. The same command resumes.
"""

import argparse
import json
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import yaml

from benchmarks.tasks import records
from benchmarks.tasks.records import SIZES
from pmh_lightning.audit.claims import published
from pmh_lightning.cli.configs import authors_configs
from pmh_lightning.study import StudyResult

RECIPES = ("default", "authors")


def options_of(task: str, recipe: str) -> list[str]:
    """The task's size, and last what a file in ``sizes/RECIPE`` changes for that recipe alone."""
    options = ["--recipe", recipe, "--config", str(SIZES[task])]
    if recipe == "authors":
        claimed = published().tasks[task]
        # Plain training scores the same under both recipes, so it is repeated only for its drift at their layers.
        is_about_drift = any(claim.metric == "drift" for claim in claimed.claims)
        options += ["--arms", *(["erm"] if is_about_drift else []), "matched"]
        options += ["--study.baselines", json.dumps(claimed.baselines)] if claimed.baselines else []
    for_this_recipe = SIZES[task].parent / recipe / SIZES[task].name
    return [*options, "--config", str(for_this_recipe)] if for_this_recipe.exists() else options


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tasks", description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=SIZES)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds a folder for each data set")
    parser.add_argument("--work", type=Path, default=Path("runs/tasks"), help="a folder for the studies")
    parser.add_argument("--results", type=Path, default=records.FOLDER, help="by default, the published results")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES, help="by default, both")
    parser.add_argument("--study", default="", help="further options of pmh study, as in --study='--seeds 1'")
    parser.add_argument(
        "--keep-plain",
        action="store_true",
        help="keep the figures of plain training, which the callback's defaults cannot change, and run the other arms",
    )
    options = parser.parse_args(argv)
    if options.keep_plain and "authors" in options.recipes:
        parser.error("--keep-plain is for our defaults alone. Add --recipes default.")
    for_study = shlex.split(options.study)
    claimed = published().tasks
    for task in options.tasks:
        root = options.data / (claimed[task].data if task in claimed else task)
        for recipe in (name for name in options.recipes if name == "default" or task in authors_configs()):
            name = task if recipe == "default" else f"{task}_{recipe}"
            study = ["study", task, *options_of(task, recipe), "--data.root", root]
            file = options.results / f"{name}.json"
            plain = [run for run in records.read(file).runs if run.arm == "erm"] if options.keep_plain else []
            if plain:
                study += ["--arms", *(arm for arm in yaml.safe_load(SIZES[task].read_bytes())["arms"] if arm != "erm")]
            command = [sys.executable, "-m", "pmh_lightning", *study, "--out", options.work / name, *for_study]
            subprocess.run(list(map(str, command)), check=True)
            result = StudyResult.load(options.work / name)
            records.write(replace(result, runs=[*plain, *result.runs]), file)


if __name__ == "__main__":
    main()
