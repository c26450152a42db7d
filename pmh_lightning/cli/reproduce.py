"""``pmh reproduce``."""

import json
import subprocess
import sys
from pathlib import Path

from pmh_lightning.audit.claims import PublishedTask, published
from pmh_lightning.cli.audit import audit_folder
from pmh_lightning.cli.parser import Parser
from pmh_lightning.errors import PMHError, require_choice
from pmh_lightning.study.result import FILE_NAME


def run(command: str, arguments: list[str]) -> None:
    parser = Parser(
        prog="pmh reproduce",
        description="Runs every task whose data is present, with our default recipe and with the authors', and then "
        "the audit. The same command resumes.",
        epilog="Any other option, such as `--seeds 3` or `--trainer.devices 4`, is passed on to each `pmh study`.",
        allow_abbrev=False,
    )
    parser.add_argument("--data", default="data", help="The folder that holds a folder for each data set.")
    parser.add_argument(
        "--out", required=True, help="The folder to write into. Each task's study gets a folder inside it."
    )
    parser.add_argument(
        "--tasks", nargs="+", help="The tasks to run. By default they are all that have published claims."
    )
    given, for_study = parser.parse_own_options(arguments)
    tasks, data, out = published().tasks, Path(given.data).expanduser(), Path(given.out).expanduser()
    names = [name.lower() for text in given.tasks or tasks for name in text.split(",") if name]
    for name in names:
        require_choice("tasks", name, tasks)
    roots = {name: _root(data, name, tasks[name]) for name in names}
    present = {name: root for name, root in roots.items() if root is not None}
    if not present:
        folders = ", ".join(dict.fromkeys(tasks[name].data for name in names))
        raise PMHError(f"`data`: {data} holds none of the folders {folders}. For what each needs, run `pmh tasks`.")
    for name in [name for name in names if name not in present]:
        print(f"{name}: skipped, as there is no {data / tasks[name].data}.", flush=True)
    failed = []
    for name, root in present.items():
        for folder, options in _studies(name, tasks[name]).items():
            print(f"{folder}: a study on {root}.", flush=True)
            # In a process of its own: DDP starts the others by running the command again, and a failure ends one study.
            study = [sys.executable, "-m", "pmh_lightning", "study", name, "--data.root", str(root)]
            if subprocess.run([*study, "--out", str(out / folder), *options, *for_study], check=False).returncode:
                failed.append(folder)
    if any(out.rglob(FILE_NAME)):
        audit_folder(out)
    if failed:
        raise PMHError(f"the study of {', '.join(failed)} failed, as printed above. Run the same command to go on.")


def _root(data: Path, name: str, task: PublishedTask) -> Path | None:
    folders = sorted(data.iterdir()) if data.is_dir() else []
    return next((f for f in folders if f.name.lower() in (name, task.data) and f.is_dir() and any(f.iterdir())), None)


def _studies(name: str, task: PublishedTask) -> dict[str, list[str]]:
    """By folder, the options for our default recipe and for the authors', which has the arms that the claims name."""
    for_a_verdict, folds = ["erm", "augment", "matched"], ["--study.folds", str(task.folds)] if task.folds else []
    arms = dict.fromkeys([*for_a_verdict, *(arm for claim in task.claims for arm in claim.arms)])
    claimed = [*folds, "--arms", *arms, *(["--study.baselines", json.dumps(task.baselines)] if task.baselines else [])]
    if not task.has_recipe:
        return {name: claimed}
    return {name: [*folds, "--arms", *for_a_verdict], f"{name}_authors": ["--recipe", "authors", *claimed]}
