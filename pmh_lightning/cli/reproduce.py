"""``pmh reproduce``."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from pmh_lightning.audit.claims import PublishedTask, published
from pmh_lightning.cli.audit import audit_folder
from pmh_lightning.errors import PMHError, require_choice
from pmh_lightning.study.result import FILE_NAME


def run(command: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "pmh reproduce",
        description="Runs a study of every task whose data is present, then the audit. The same command resumes.",
        epilog="Any other option, such as --seeds 3 or --trainer.devices 4, goes to each pmh study.",
        allow_abbrev=False,
    )
    parser.add_argument("--data", default="data", help="The folder that holds a folder for each data set.")
    parser.add_argument("--out", required=True, help="Each task's study goes into a folder in this one.")
    parser.add_argument("--tasks", nargs="+", help="By default, all that have published claims.")
    given, for_study = parser.parse_known_args(arguments)
    tasks, data, out = published().tasks, Path(given.data).expanduser(), Path(given.out).expanduser()
    names = [name.lower() for text in given.tasks or tasks for name in text.split(",") if name]
    for name in names:
        require_choice("tasks", name, tasks)
    present = {name: root for name in names if (root := _root(data, name, tasks[name]))}
    if not present:
        folders = ", ".join(dict.fromkeys(tasks[name].data for name in names))
        raise PMHError(f"data: {data} holds none of the folders {folders}. For what each needs, run: pmh tasks")
    for name in [name for name in names if name not in present]:
        print(f"{name}: skipped, as there is no {data / tasks[name].data}.", flush=True)
    failed = []
    for name, root in present.items():
        print(f"{name}: a study on {root}.", flush=True)
        # In a process of its own: DDP starts the others by running the command again, and one failure ends one task.
        study = [
            sys.executable,
            "-m",
            "pmh_lightning",
            "study",
            name,
            "--data.root",
            str(root),
            "--out",
            str(out / name),
        ]
        if subprocess.run([*study, *_arms(tasks[name]), *for_study], check=False).returncode:
            failed.append(name)
    if any(out.rglob(FILE_NAME)):
        audit_folder(out)
    if failed:
        raise PMHError(f"the study of {', '.join(failed)} failed, as printed above. Run the same command to go on.")


def _root(data: Path, name: str, task: PublishedTask) -> Path | None:
    folders = sorted(data.iterdir()) if data.is_dir() else []
    return next((f for f in folders if f.name.lower() in (name, task.data) and f.is_dir() and any(f.iterdir())), None)


def _arms(task: PublishedTask) -> list[str]:
    """Those that the claims name, and those that a verdict needs."""
    arms = dict.fromkeys(["erm", "augment", "matched", *(arm for claim in task.claims for arm in claim.arms)])
    return ["--arms", *arms, *(["--study.baselines", json.dumps(task.baselines)] if task.baselines else [])]
