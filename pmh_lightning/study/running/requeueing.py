"""A study that runs inside a SLURM job goes back into the queue when the job's time is nearly up."""

import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning.pytorch.plugins.environments import SLURMEnvironment


@contextmanager
def requeued_at_signal(trainer: Mapping[str, Any]) -> Iterator[None]:
    """Takes the place of Lightning's handler, which a Trainer then leaves out.

    That one exists only while a Trainer runs, so the signal would kill a study between two of them. It would also leave
    a checkpoint that a study never reads, since a run that was cut off starts again.
    """
    number = _requeue_signal(trainer)
    is_free = number is not None and signal.getsignal(number) == signal.SIG_DFL
    if number is None or not is_free or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(number, partial(_requeue, dict(os.environ)))  # a launcher may hide the job's variables
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL)


def _requeue_signal(trainer: Mapping[str, Any]) -> signal.Signals | None:
    if not SLURMEnvironment.detect():
        return None
    plugins: Any = trainer.get("plugins")
    for plugin in plugins if isinstance(plugins, list | tuple) else [plugins]:
        if hasattr(plugin, "auto_requeue"):  # a SLURMEnvironment, of either of Lightning's namespaces
            return plugin.requeue_signal if plugin.auto_requeue else None
    return signal.SIGUSR1


def _requeue(variables: Mapping[str, str], *_: object) -> None:
    if variables.get("SLURM_PROCID", "0") == "0":
        # An array's last task has the whole array's number as its own.
        array, task = variables.get("SLURM_ARRAY_JOB_ID"), variables.get("SLURM_ARRAY_TASK_ID")
        subprocess.run(["scontrol", "requeue", f"{array}_{task}" if array else variables["SLURM_JOB_ID"]], check=False)
