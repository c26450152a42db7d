"""What the tests of a cluster share."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from lightning.pytorch import Callback

from pmh_lightning.study import StudyResult

PMH = f"{shlex.quote(sys.executable)} -m pmh_lightning"
STUDY = "study digits --seeds 1 --arms erm matched --trainer.max_epochs 2"
HELD = "--trainer.callbacks+=tests.cluster.jobs.HeldOnce"


class HeldOnce(Callback):
    """Notes each epoch that starts. Until its job is restarted, it crawls in the second, so a test can interrupt it."""

    def on_train_epoch_start(self, trainer, module):
        if trainer.is_global_zero:
            with Path("epochs.txt").open("a") as file:
                print(os.environ.get("SLURM_RESTART_COUNT", 0), trainer.current_epoch, file=file)

    def on_train_batch_end(self, trainer, *_):
        is_first_arm = Path(trainer.default_root_dir).name == "erm-0"
        if trainer.current_epoch == 1 and not is_first_arm and "SLURM_RESTART_COUNT" not in os.environ:
            Path(f"held_{trainer.global_rank}").write_text(os.environ["SLURM_JOB_ID"])
            time.sleep(5)


def sh(command, **options):
    return subprocess.check_output(command, shell=True, text=True, timeout=600, **options).strip()


def wait_until(condition):
    deadline = time.monotonic() + 400
    while not condition():
        assert time.monotonic() < deadline, [path.read_text() for path in Path().glob("*.out")]
        time.sleep(0.5)


def submit(command, options=""):
    return sh(f"sbatch --parsable --open-mode=append {options} --wrap {shlex.quote(command)}")


def held_job():
    wait_until(lambda: Path("held_0").exists() and Path("held_0").read_text())
    return Path("held_0").read_text()


def start_again_at_once(job):
    """SLURM would let a requeued job wait for two minutes."""
    wait_until(lambda: "JobState=PENDING" in sh(f"scontrol show job {job}"))
    sh(f"scontrol update JobId={job} StartTime=now")


def require_success(job):
    wait_until(lambda: not sh(f"squeue --noheader --jobs {job}"))
    assert "JobState=COMPLETED" in sh(f"scontrol show job {job}"), Path(f"slurm-{job}.out").read_text()


def scores(folder):
    return {run.arm: run.metrics for run in StudyResult.load(folder).runs}
