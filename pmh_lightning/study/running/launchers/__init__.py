"""Where a study's jobs run: in this process, side by side in others, or on a SLURM cluster."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from pmh_lightning.errors import PMHError
from pmh_lightning.study.running.launchers.base import InSequence, Jobs, Launcher
from pmh_lightning.study.running.launchers.processes import Processes
from pmh_lightning.study.running.launchers.slurm import Slurm, outside_allocation


@contextmanager
def launched(
    jobs: Jobs, slurm: Mapping[str, Any] | None, trainer: Mapping[str, Any], folder: Path
) -> Iterator[Launcher]:
    """Runs in other processes or jobs are no tasks of the SLURM job that the study itself may be in."""
    with (
        nullcontext() if jobs == 1 and slurm is None else outside_allocation(),
        closing(_launcher_for(jobs, slurm, trainer, folder)) as launcher,
    ):
        yield launcher


def _launcher_for(jobs: Jobs, slurm: Mapping[str, Any] | None, trainer: Mapping[str, Any], folder: Path) -> Launcher:
    if jobs != "auto" and (not isinstance(jobs, int) or jobs < 1):
        raise PMHError(f"`jobs`: got {jobs!r}. Give how many runs go side by side, 1 or more, or 'auto'.")
    if slurm is None:
        return InSequence() if jobs == 1 else Processes(jobs, trainer)
    if jobs != 1:
        raise PMHError(
            "`jobs`: under `slurm` the scheduler decides how many runs go side by side. Leave `jobs` out, and give "
            "`slurm` an `array_parallelism`."
        )
    return Slurm(slurm, folder)
