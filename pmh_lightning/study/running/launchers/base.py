from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import cloudpickle

from pmh_lightning.errors import PMHError
from pmh_lightning.study.result import Job, Run
from pmh_lightning.study.running.worker import Worker

Jobs = int | Literal["auto"]
#: Told that a job starts here, it returns a function that takes the share of the job that is done.
Announce = Callable[[Job], Callable[[float], None]]


class Launcher(ABC):
    #: How many jobs run at once; None if a scheduler decides.
    side_by_side: int | None = 1
    advice = ""

    def trainer(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The Trainer's arguments for the trial steps, which this process takes."""
        return dict(options)

    @abstractmethod
    def run(self, worker: Worker, jobs: list[Job], announce: Announce) -> Iterator[tuple[Job, Run]]:
        """Yield the runs as they finish. After a failure, those under way still finish, and then it is raised."""

    def close(self) -> None:  # noqa: B027 (not every launcher holds something)
        """Ends what is still running."""


class InSequence(Launcher):
    def run(self, worker: Worker, jobs: list[Job], announce: Announce) -> Iterator[tuple[Job, Run]]:
        for job in jobs:
            yield job, worker.here(job, announce(job))


def pickled(worker: Worker) -> bytes:
    try:
        return cloudpickle.dumps(worker)
    except Exception as error:  # a user's object can refuse in any way
        raise PMHError(
            f"The study cannot be sent to another process ({error}). Open files and connections inside the module's "
            "and the data's factories, or run it in sequence."
        ) from error
