import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import submitit

from pmh_lightning._core.trainers import ONE_DEVICE
from pmh_lightning.errors import PMHError, choices_hint
from pmh_lightning.study.result import Job, Run
from pmh_lightning.study.running.launchers.base import Announce, Launcher, pickled, run_pickled
from pmh_lightning.study.running.worker import Worker

_SECONDS_BETWEEN_POLLS = 1


class Slurm(Launcher):
    """An array for each call of ``run``, with one task on one device for each job."""

    side_by_side = None

    def __init__(self, parameters: Mapping[str, Any], folder: Path) -> None:
        valid = submitit.SlurmExecutor._valid_parameters() - {"nodes", "ntasks_per_node", "map_count"}
        for name in parameters.keys() - valid:
            raise PMHError(f"slurm: a study takes no {name!r}. {choices_hint(name, sorted(valid))}")
        if not isinstance(parameters.get("time"), int):
            raise PMHError("slurm: give each run's limit in whole minutes, as in {time: 60, gpus_per_node: 1}.")
        if shutil.which("sbatch") is None or shutil.which("srun") is None:
            raise PMHError("slurm: sbatch or srun was not found. Start the study on the cluster, or use jobs instead.")
        self._parameters, self._folder = dict(parameters), folder
        self._running: dict[submitit.Job[Run], Job] = {}

    def trainer(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The node that submits need not have the accelerator that the runs ask for."""
        return {**options, **ONE_DEVICE, "accelerator": "auto" if options.get("accelerator") != "cpu" else "cpu"}

    def run(self, worker: Worker, jobs: list[Job], announce: Announce) -> Iterator[tuple[Job, Run]]:
        if not jobs:
            return
        executor = submitit.SlurmExecutor(self._folder / "slurm")
        defaults = {"job_name": "pmh", "cpus_per_task": worker.numerics.threads}
        executor.update_parameters(**defaults | self._parameters)
        try:
            submitted = executor.map_array(run_pickled, [pickled(worker)] * len(jobs), jobs)
        except submitit.core.utils.FailedJobError as error:
            raise PMHError(f"slurm: sbatch refused the jobs: {str(error).strip()}") from error
        self._running, failures = dict(zip(submitted, jobs, strict=True)), []
        for task in submitit.helpers.as_completed(submitted, poll_frequency=_SECONDS_BETWEEN_POLLS):
            job = self._running.pop(task)
            if task.exception() is None:
                yield job, task.result()
            else:
                failures.append(f"{job.arm}, seed {job.seed}: see {task.paths.stderr}")
        if failures:
            raise PMHError(
                f"slurm: {len(failures)} of {len(jobs)} runs failed ({failures[0]}). The others are kept, and the same "
                "command runs these again."
            )

    def close(self) -> None:
        while self._running:
            self._running.popitem()[0].cancel(check=False)
