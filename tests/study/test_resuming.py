"""A study notices every change before it goes on, and stops when it is told to."""

import os
import signal
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from pmh_lightning.errors import PMHError
from pmh_lightning.study import StudyResult
from pmh_lightning.study.running.launchers import slurm
from tests.study.test_study import run
from tests.support import Net, loader, rows


class Scheduled(Net):
    def __init__(self, gamma=0.5, frozen_from=9):
        super().__init__()
        self._factor, self.frozen_from = gamma, frozen_from

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, self._factor)]


def with_a_later_change():
    class Scheduled(globals()["Scheduled"]):
        def on_train_epoch_end(self):
            self.head.requires_grad_(False)

    return Scheduled()


def data(changed=None):
    x, y = (tensor.clone() for tensor in rows(200))
    if changed == "label":
        y[-1] = (y[-1] + 1) % 2
    elif changed == "input":
        x[-1, 0] += 0.5
    return DataLoader(TensorDataset(x, y), 50), loader()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": partial(data, "label")}, "the data"),
        ({"data": partial(data, "input")}, "the data"),
        ({"module": partial(Scheduled, gamma=0.1)}, "the optimiser or its schedule"),
        ({"module": partial(Scheduled, frozen_from=1)}, "an argument of the module or the data"),
        ({"module": with_a_later_change}, "the code of the module or the data"),
    ],
)
def test_a_change_that_the_first_step_does_not_show_is_refused(change, message):
    given = {"module": Scheduled, "data": data, "arms": ["erm"], "seeds": 1}
    first = run(**given)
    with pytest.raises(PMHError, match=f"{message} has changed"):
        run(**given | change)
    assert StudyResult.load("out").runs == first.runs


@pytest.mark.parametrize("hook", ["on_train_end", "on_test_start", "on_test_end"])
def test_sigterm_stops_a_study_between_its_training_steps_too(hook):
    trained = []

    class Terminated(Net):
        def teardown(self, stage):
            if stage == "fit" and Path("out/study.json").exists():
                trained.append(stage)

    def terminate(self):
        if Path("out/study.json").exists():
            os.kill(os.getpid(), signal.SIGTERM)

    setattr(Terminated, hook, terminate)
    with pytest.raises(SystemExit):
        run(Terminated, seeds=1)
    assert len(trained) == 1


@pytest.mark.parametrize(
    ("squeue", "has_ended"),
    [
        ("echo 7_0", False),  # in any state, suspended too
        ("echo 'Socket timed out' >&2; exit 1", False),
        ("true", True),
        ("echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1", True),
    ],
)
def test_a_slurm_task_without_a_result_has_ended_only_once_the_queue_has_lost_it(squeue, has_ended, monkeypatch):
    Path("squeue").write_text(f"#!/bin/sh\n{squeue}\n")
    Path("squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    monkeypatch.setattr(slurm, "_SECONDS_BETWEEN_QUERIES", 0)
    polls, task = [], SimpleNamespace(job_id="7_0", paths=SimpleNamespace(result_pickle=Path("result")))

    def wait(seconds):
        polls.append(seconds)
        if len(polls) == 5:
            Path("result").touch()

    monkeypatch.setattr(slurm, "time", SimpleNamespace(sleep=wait, monotonic=lambda: 0))
    assert list(slurm._as_they_end([task])) == [task]
    assert Path("result").exists() != has_ended
