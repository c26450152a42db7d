"""With SLURM's variables and signals alone. tests/cluster has a real one."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from pmh_lightning.adapters.training import make_trainer
from pmh_lightning.cli import main
from tests.study.test_study import TWO_EPOCHS, run
from tests.support import Net, loader

JOB = {"NTASKS": 1, "JOB_NAME": "job", "JOB_ID": 7, "PROCID": 0, "LOCALID": 0, "NODEID": 0}
SMALL = ["digits", "--model.width", "8"]
FIT = ["fit", *SMALL, "--trainer.max_epochs", "3", "--trainer.callbacks+=tests.test_under_slurm.Signalled"]


@pytest.fixture(autouse=True)
def _in_a_job_beside_a_stray_checkpoint(monkeypatch, tmp_path):
    for name, value in JOB.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    Path("hpc_ckpt_1.ckpt").write_text("Loading this would fail.")
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> asked.txt\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")


class Signalled(Callback):
    """Notes the step that training starts at, and gets SLURM's warning in the second epoch."""

    def on_train_start(self, trainer, module):
        Path("first_step.txt").write_text(str(trainer.global_step))

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            signal.raise_signal(signal.SIGUSR1)


def first_step(*options):
    main([*FIT, *options])
    return int(Path("first_step.txt").read_text())


def test_a_study_scores_its_own_runs(monkeypatch):
    found = run(seeds=1)
    monkeypatch.delenv("SLURM_NTASKS")
    assert [one.metrics for one in found.runs] == [one.metrics for one in run(seeds=1, out="outside").runs]


@pytest.mark.parametrize("command", ["validate", "test", "predict", "preflight"])
def test_no_command_loads_the_stray_file(command, capsys):
    main([command, *SMALL])
    assert capsys.readouterr().out


def test_an_adapters_trainer_does_not_load_the_stray_file():
    (trainer := make_trainer({"accelerator": "cpu"})).fit(Net(), loader())
    assert (trainer.ckpt_path, trainer.global_step) == (None, 4)


def test_a_fit_resumes_only_what_the_same_command_saved_in_the_same_requeued_job(monkeypatch, capsys):
    assert first_step() == 0
    assert "give `--ckpt_path hpc`" in capsys.readouterr().err
    assert Path("asked.txt").read_text() == "requeue 7\n"
    (saved,) = Path().glob("requeued_7_*.ckpt")
    step = torch.load(saved, weights_only=True)["global_step"]
    assert first_step() == 0  # a later job with the same number
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert first_step() == step > 0
    assert first_step("--pmh.weight", "2") == 0
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    assert first_step() == 0
    shutil.copy(saved, "hpc_ckpt_2.ckpt")
    assert first_step("--ckpt_path", "hpc") == step


def test_a_study_is_requeued_by_a_signal_between_its_trainers_and_restores_the_handler():
    def signalled_module():
        signal.raise_signal(signal.SIGUSR1)
        return Net()

    usual = signal.getsignal(signal.SIGUSR1)
    run(signalled_module, seeds=1, arms=["erm"], trainer=TWO_EPOCHS)
    assert set(Path("asked.txt").read_text().splitlines()) == {"requeue 7"}
    assert signal.getsignal(signal.SIGUSR1) == usual
