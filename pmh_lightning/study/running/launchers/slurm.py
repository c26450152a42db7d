import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import submitit

from pmh_lightning._compat import slurm_parameters
from pmh_lightning._trainers import ONE_DEVICE
from pmh_lightning.errors import PMHError, choices_hint
from pmh_lightning.study.result import Job, Run
from pmh_lightning.study.running.launchers.base import Announce, Launcher, pickled
from pmh_lightning.study.running.worker import Worker

_SECONDS_BETWEEN_POLLS = 1
#: The queue is asked less often than the folder. A result may also take this long to show on a shared disk.
_SECONDS_BETWEEN_QUERIES = 20
#: A run saves nothing when its time is up, so it needs little warning. submitit's own 90 seconds would be lost to it.
_DEFAULTS = {"job_name": "pmh", "signal_delay_s": 10}
#: These variables say which cluster to ask and how. A user or a site sets them, and no allocation does.
_USERS_OWN = ("SBATCH_", "SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")


@contextmanager
def outside_allocation() -> Iterator[None]:
    """Hides the variables of the job that this process is in, which Lightning would read and new jobs inherit."""
    if "SLURM_JOB_ID" not in os.environ:
        yield
        return
    kept = {name: value for name, value in os.environ.items() if name.startswith(_USERS_OWN)}
    with submitit.helpers.clean_env():
        os.environ.update(kept)
        yield


class Slurm(Launcher):
    """An array for each call of ``run``, with one task on one device for each job."""

    side_by_side = None

    def __init__(self, parameters: Mapping[str, Any], folder: Path) -> None:
        valid = slurm_parameters(submitit.SlurmExecutor) - {"nodes", "ntasks_per_node", "map_count"}
        for name in parameters.keys() - valid:
            raise PMHError(f"`slurm`: a study takes no {name!r}. {choices_hint(name, sorted(valid))}")
        if not isinstance(parameters.get("time"), int):
            raise PMHError("`slurm`: give each run's limit in whole minutes, as in {time: 60, gpus_per_node: 1}.")
        self._parameters: dict[str, Any] = {**_DEFAULTS, **parameters}
        self._folder = folder
        further = {
            name.replace("-", "_"): value for name, value in (parameters.get("additional_parameters") or {}).items()
        }
        counts = {name: further.get(name, parameters.get(name)) for name in ("cpus_per_task", "cpus_per_gpu")}
        self._cpus = {name: count for name, count in counts.items() if count}
        if len(self._cpus) > 1:
            raise PMHError("`slurm`: SLURM takes `cpus_per_task` or `cpus_per_gpu`, but not both. Leave one out.")
        if shutil.which("sbatch") is None or shutil.which("srun") is None:
            raise PMHError(
                "`slurm`: sbatch or srun was not found. Start the study on the cluster, or use `jobs` instead."
            )
        # Without that variable, torch's threads are as many as this node has cores, which says nothing about a run.
        self._has_chosen_threads = "OMP_NUM_THREADS" in os.environ
        if not self._cpus and not self._has_chosen_threads:
            self.advice = "Each run gets the cluster's default number of CPUs, unless `slurm` has a `cpus_per_task`."
        self._running: dict[submitit.Job[Run], Job] = {}

    def trainer(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The node that submits need not have the accelerator that the runs ask for."""
        return {**options, **ONE_DEVICE, "accelerator": "auto" if options.get("accelerator") != "cpu" else "cpu"}

    def run(self, worker: Worker, jobs: list[Job], announce: Announce) -> Iterator[tuple[Job, Run]]:
        if not jobs:
            return
        executor = submitit.SlurmExecutor(self._folder / "slurm")
        executor.update_parameters(**self._parameters | self._cpu_request(worker.numerics.threads))
        try:
            work = partial(_run_on_allotted_cpus, pickled(worker), self._has_chosen_threads)
            submitted = executor.map_array(work, jobs)
        except submitit.core.utils.FailedJobError as error:
            raise PMHError(f"`slurm`: sbatch refused the jobs: {str(error).strip()}") from error
        self._running, failures = dict(zip(submitted, jobs, strict=True)), []
        for task in _as_they_end(submitted):
            job = self._running.pop(task)
            if task.paths.result_pickle.exists() and task.exception() is None:
                yield job, task.result()
            else:
                failures.append(f"{job.arm}, seed {job.seed}: see {task.paths.stderr}")
        if failures:
            raise PMHError(
                f"`slurm`: {len(failures)} of {len(jobs)} runs failed ({failures[0]}). The others are kept, and the "
                "same command runs these again."
            )

    def close(self) -> None:
        while self._running:
            self._running.popitem()[0].cancel(check=False)

    def _cpu_request(self, threads: int) -> dict[str, Any]:
        count = self._cpus.get("cpus_per_task") if self._cpus else threads if self._has_chosen_threads else None
        if count is None:
            return {}
        # Since SLURM 22.05, srun does not take this number over from sbatch.
        return {
            "cpus_per_task": count,
            "srun_args": [f"--cpus-per-task={count}", *(self._parameters.get("srun_args") or ())],
        }


def _as_they_end(tasks: list[submitit.Job[Run]]) -> Iterator[submitit.Job[Run]]:
    """A task has ended once its result is there, or once the queue has twice been without it.

    submitit asks ``sacct``, which many clusters lack, and takes a task that is suspended for one that has ended.
    """
    waiting, asked_at = list(tasks), time.monotonic()
    absent: set[str] = set()
    while waiting:
        gone: set[str] = set()
        if time.monotonic() - asked_at >= _SECONDS_BETWEEN_QUERIES:
            absent_now = _not_in_queue(waiting)
            gone, absent, asked_at = absent & absent_now, absent_now, time.monotonic()
        for task in [task for task in waiting if task.job_id in gone or task.paths.result_pickle.exists()]:
            waiting.remove(task)
            yield task
        if waiting:
            time.sleep(_SECONDS_BETWEEN_POLLS)


def _not_in_queue(tasks: list[submitit.Job[Run]]) -> set[str]:
    """One question about the whole array clears most tasks, and each of the others gets its own."""
    if shutil.which("squeue") is None:
        return {task.job_id for task in tasks if task.done()}
    listed = _queue(tasks[0].job_id.partition("_")[0]) or []
    return {task.job_id for task in tasks if task.job_id not in listed and _queue(task.job_id) == []}


def _queue(job: str) -> list[str] | None:
    """The job's tasks in any state, or None if the controller does not answer. squeue fails for one that it forgot."""
    command = ["squeue", "--noheader", "--array", "--format=%i", f"--jobs={job}"]
    own = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}  # they filter it
    answer = subprocess.run(command, capture_output=True, text=True, env=own, check=False)
    return None if answer.returncode and "Invalid job id" not in answer.stderr else answer.stdout.split()


def _run_on_allotted_cpus(pickled_worker: bytes, has_chosen_threads: bool, job: Job) -> Run:
    worker = cloudpickle.loads(pickled_worker)
    if not has_chosen_threads:
        threads = int(os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE") or 1)
        worker = replace(worker, numerics=replace(worker.numerics, threads=threads))
    return worker.elsewhere(job)
