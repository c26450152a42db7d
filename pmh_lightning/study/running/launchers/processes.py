import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from typing import Any

import cloudpickle
import loky
import torch
from lightning.pytorch import Trainer

from pmh_lightning._trainers import ONE_DEVICE
from pmh_lightning.errors import PMHError
from pmh_lightning.study.result import Job, Run
from pmh_lightning.study.running.launchers.base import Announce, Jobs, Launcher, pickled
from pmh_lightning.study.running.worker import Worker

#: In a pool's process, the pickled worker. It is sent once, as it may hold a whole data set.
_received: list[bytes] = []
_SECONDS_BETWEEN_LOOKS = 0.5


class Processes(Launcher):
    """Each keeps one of the Trainer's devices, and takes the next job when it is free."""

    def __init__(self, jobs: Jobs, trainer: Mapping[str, Any]) -> None:
        given = {name: trainer[name] for name in ("accelerator", "devices") if name in trainer}
        try:
            resolved = Trainer(**given, logger=False)
        except (ValueError, TypeError) as error:
            raise PMHError(f"`trainer`: {error}") from error
        threads, cores = torch.get_num_threads(), loky.cpu_count()
        on_cpu = resolved.strategy.root_device.type == "cpu"
        if jobs == "auto":
            jobs = max(cores // threads, 1) if on_cpu else resolved.num_devices
        self.side_by_side = jobs
        self._devices = [1 if on_cpu else [resolved.device_ids[i % resolved.num_devices]] for i in range(jobs)]
        if on_cpu and threads > 1 and (jobs == 1 or jobs * threads > cores):
            self.advice = (
                f"Each run keeps its {threads} threads, since torch's results depend on their number. For more runs "
                f"side by side on these {cores} cores, start the study with OMP_NUM_THREADS=1."
            )
        self._pools: list[loky.ProcessPoolExecutor] = []

    def trainer(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return {**options, **ONE_DEVICE, "devices": self._devices[0]}

    def run(self, worker: Worker, jobs: list[Job], announce: Announce) -> Iterator[tuple[Job, Run]]:
        self._pools += [_pool(worker) for _ in self._devices[len(self._pools) : len(jobs)]]
        waiting, free = list(jobs), list(range(len(self._pools)))
        running: dict[Future[Run], tuple[Job, int]] = {}
        failure: BaseException | None = None
        while running or (waiting and failure is None):
            while waiting and free and failure is None:
                job, slot = waiting.pop(0), free.pop(0)
                with _deaf_to_ctrl_c():
                    running[self._pools[slot].submit(_work, job, self._devices[slot])] = job, slot
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job, slot = running.pop(future)
                free.append(slot)
                if future.exception() is None:
                    yield job, future.result()
                failure = failure or future.exception()
        if isinstance(failure, loky.BrokenProcessPool):
            raise PMHError(
                "`jobs`: a run's process was killed, most often for want of memory. Run the same command with fewer "
                "`jobs`. The finished runs are kept."
            ) from failure
        if failure is not None:
            raise failure

    def close(self) -> None:
        while self._pools:
            self._pools.pop().shutdown(kill_workers=True)


def _pool(worker: Worker) -> loky.ProcessPoolExecutor:
    # Threads that spin while they wait would take the cores from the other runs.
    environment = {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "PASSIVE")}
    arguments = pickled(worker), multiprocessing.get_start_method(), os.getpid()
    return loky.ProcessPoolExecutor(1, initializer=_start, initargs=arguments, env=environment)


@contextmanager
def _deaf_to_ctrl_c() -> Iterator[None]:
    """A process that starts in the block stays so. A terminal signals them all, and the study ends its own."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    usual = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


def _end_with(study: int) -> None:
    """A study that is killed cannot close its pools. On Windows, a process keeps its parent's number all the same."""
    while os.name == "nt" or os.getppid() == study:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    os._exit(1)


def _start(pickled_worker: bytes, start_method: str, study: int) -> None:
    threading.Thread(target=_end_with, args=[study], daemon=True).start()
    multiprocessing.set_start_method(start_method, force=True)  # a DataLoader's workers cannot start by loky's
    _received.append(pickled_worker)


def _work(job: Job, devices: Any) -> Run:
    return cloudpickle.loads(_received[0]).elsewhere(job, devices)
