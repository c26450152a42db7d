"""A built-in config, run as a user runs it."""

import csv
import os
from pathlib import Path

from pmh_lightning.cli import main
from pmh_lightning.study import StudyResult

REAL_DATA = Path(os.environ.get("PMH_DATA", Path(__file__).parents[3] / "shared" / "data"))
_QUIET = ["--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false"]


def logged_by(command, task, options):
    """The last value of each name that ``pmh COMMAND TASK OPTIONS`` logs. Its files are in a new version folder."""
    logger = '--trainer.logger={"class_path": "CSVLogger", "init_args": {"save_dir": ".", "name": "logs"}}'
    main([command, task, *_QUIET, logger, "--trainer.log_every_n_steps=1", *options.split()])
    with max(Path("logs").glob("*/metrics.csv")).open() as file:
        return {name: float(value) for row in csv.DictReader(file) for name, value in row.items() if value}


def checkpoint():
    return next(Path("logs").rglob("*.ckpt"))


def studied(task, options, arms=("erm", "matched", "signal")):
    """Each arm's metrics on one seed."""
    main(["study", task, "--out=out", "--seeds=1", *_QUIET, *options.split(), "--arms", *arms])
    return {run.arm: run.metrics for run in StudyResult.load("out").runs}


TWO_PROCESSES = "--trainer.devices=2 --trainer.strategy=ddp_fork"
