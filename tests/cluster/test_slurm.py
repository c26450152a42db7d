"""Against a real SLURM."""

import subprocess
from pathlib import Path

import pytest
import torch

from pmh_lightning.cli import main
from pmh_lightning.errors import PMHError
from pmh_lightning.study import StudyResult
from tests.cluster.jobs import HELD, PMH, STUDY, held_job, require_success, scores, sh, start_again_at_once, submit
from tests.study.test_study import run
from tests.support import Net


class NotesThreads(Net):
    def on_train_end(self):
        Path("threads.txt").write_text(str(torch.get_num_threads()))


@pytest.mark.parametrize(
    ("request_", "cpus"), [({}, 1), ({"cpus_per_task": 2}, 2), ({"cpus_per_gpu": 3, "gpus_per_node": 1}, 3)]
)
@pytest.mark.filterwarnings("ignore:.*cpus_per_gpu")
def test_a_run_has_the_cpus_that_were_asked_for_whatever_the_login_node_has(request_, cpus, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    torch.set_num_threads(8)  # more than the node has
    try:
        run(NotesThreads, arms=["erm"], seeds=1, slurm={"time": 20, **request_})
    finally:
        torch.set_num_threads(1)
    assert Path("threads.txt").read_text() == str(cpus)


def test_a_request_that_no_node_meets_is_named():
    with pytest.raises(PMHError, match=r"(?s)sbatch refused the jobs.*invalid partition"):
        run(seeds=1, slurm={"time": 5, "partition": "none"})


def test_an_array_from_inside_an_allocation_survives_a_requeue_and_equals_the_study_in_sequence():
    outer = submit(f"{PMH} {STUDY} {HELD} --out array --slurm '{{time: 20}}'", "--ntasks=2")
    task = held_job()
    sh(f"scontrol requeue {task}")
    start_again_at_once(task)
    require_success(outer)
    main([*STUDY.split(), "--out", "sequence"])
    assert scores("array") == scores("sequence")
    assert "1 1" in Path("epochs.txt").read_text().splitlines()


def test_a_cancelled_run_is_named_and_the_other_is_kept():
    command = f"{PMH} {STUDY} {HELD} --out out --slurm '{{time: 20}}'"
    with subprocess.Popen(command, shell=True, stderr=subprocess.PIPE, text=True) as study:
        sh(f"scancel {held_job()}")
        assert "1 of 2 runs failed (matched, seed 0" in study.communicate(timeout=400)[1]
    assert list(scores("out")) == ["erm"]


def test_a_requeued_fit_resumes_from_its_own_checkpoint_and_no_other():
    Path("hpc_ckpt_9.ckpt").write_text("another job's")
    job = submit(f"srun {PMH} fit digits --trainer.max_epochs 4 {HELD}", "--ntasks-per-node=1")
    held_job()
    sh(f"scancel --signal=USR1 {job}")
    start_again_at_once(job)
    require_success(job)
    epochs = Path("epochs.txt").read_text().splitlines()
    assert epochs[:2] == ["0 0", "0 1"]
    assert "1 0" not in epochs
    assert epochs[-2:] == ["1 2", "1 3"]


def test_a_requeued_study_under_ddp_goes_on_from_its_finished_runs():
    Path("hpc_ckpt_9.ckpt").write_text("another job's")
    ddp = "--trainer.devices 2 --trainer.strategy ddp"
    job = submit(f"srun {PMH} {STUDY} {HELD} {ddp} --out out", "--nodes=1 --ntasks-per-node=2")
    held_job()
    (finished,) = StudyResult.load("out").runs
    sh(f"scancel --signal=USR1 {job}")
    start_again_at_once(job)
    require_success(job)
    first, second = StudyResult.load("out").runs
    assert first == finished  # with its time, so it was not trained again
    assert second.metrics["clean"] > 0.5
    assert list(Path().rglob("hpc_ckpt_*")) == [Path("hpc_ckpt_9.ckpt")]
