"""One job of a study, in whichever process it runs."""

import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pmh_lightning._storage.files import read_json, write_json
from pmh_lightning._trainers import ONE_DEVICE, lightning_hushed
from pmh_lightning.errors import PMHError
from pmh_lightning.study.result import Job, Run
from pmh_lightning.study.running.experiment import Experiment, Scoring
from pmh_lightning.study.running.numerics import Numerics

_FORMAT = 3
_RUN_FILE = "run.json"


@dataclass(frozen=True)
class Worker:
    """A finished run is also written into its own folder, so that it outlives the process that waits for it."""

    experiment: Experiment
    scoring: Scoring
    folder: Path
    is_writer: bool
    numerics: Numerics

    def here(self, job: Job, report: Callable[[float], None] | None) -> Run:
        folder = job.folder_in(self.folder)
        if self.is_writer:
            shutil.rmtree(folder, ignore_errors=True)  # what a killed run left
        run = self.experiment.run(job, self.scoring, folder, report)
        if self.is_writer and job.trial is None:
            write_json(folder / _RUN_FILE, {"format": _FORMAT, **asdict(run)})
        elif self.is_writer:
            shutil.rmtree(folder, ignore_errors=True)
        return run

    def elsewhere(self, job: Job, devices: Any = 1) -> Run:
        """In a process of its own, on one device."""
        self.numerics.apply()
        options = {**self.experiment.trainer, **ONE_DEVICE, "devices": devices}
        with lightning_hushed():
            return replace(self, experiment=replace(self.experiment, trainer=options)).here(job, None)


def finished_run(job: Job, folder: Path) -> Run | None:
    """None if its result is absent or damaged, so that it is run again."""
    path = job.folder_in(folder) / _RUN_FILE
    try:
        return read_json(path, _FORMAT, "a run's result", lambda c: Run(**{k: c[k] for k in c.keys() - {"format"}}))
    except PMHError as error:
        if error.__cause__ is None:  # it is whole, but of a newer format
            raise
        return None
