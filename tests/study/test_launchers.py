import os
import re
import threading
from pathlib import Path

import pytest
import torch

from pmh_lightning.cli import main
from pmh_lightning.errors import PMHError
from pmh_lightning.study import StudyResult
from pmh_lightning.study.running.pace import Pace, ScoringWork, expected_time
from tests.study.test_study import run
from tests.support import Net, fit, loader, weights

ROOT = Path(__file__).parents[2]

#: Runs the batch script once for each task of its array, in the background, as a cluster of one node would.
SBATCH = r"""#!/bin/bash
cp "$1" submitted.txt
env > inherited.txt
for task in $(seq 0 "$(grep -oP -- '--array=0-\K\d+' submitted.txt)"); do
    SLURM_JOB_ID=7 SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=$task SLURM_NTASKS=1 SLURM_PROCID=0 bash submitted.txt
    echo "7_$task|COMPLETED|node" >> states.txt
done > cluster.log 2>&1 &
echo "Submitted batch job 7"
"""
SACCT = "#!/bin/bash\necho 'JobID|State|NodeList'\ncat states.txt\n"
SRUN = '#!/bin/bash\nwhile [[ $1 != *python* ]]; do shift; done\nexec "$@"\n'


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    for name, content in {"sbatch": SBATCH, "srun": SRUN, "sacct": SACCT}.items():
        (folder / name).write_text(content)
        (folder / name).chmod(0o755)
    Path("states.txt").touch()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def outcome(folder):
    result = StudyResult.load(folder)
    stored = [torch.load(f"{folder}/runs/{r.arm}-{r.seed}/last.ckpt", weights_only=True) for r in result.runs]
    return (
        [(run.arm, run.seed, run.metrics) for run in result.runs],
        result.trials,
        [[value.tolist() for value in checkpoint["state_dict"].values()] for checkpoint in stored],
    )


def test_a_tuned_study_in_two_processes_equals_the_same_one_in_sequence():
    command = ["study", "digits", "--seeds", "2", "--arms", "augment", "matched", "--study.tune.trials", "2"]
    command += ["--trainer.max_epochs", "1", "--model.width", "16"]
    main([*command, "--out", "sequence"])
    main([*command, "--out", "parallel", "--jobs", "2"])
    assert outcome("parallel") == outcome("sequence")
    main([*command, "--out", "parallel"])  # either way may go on from the other
    assert outcome("parallel") == outcome("sequence")


def test_a_run_that_fails_in_its_process_is_raised_after_the_other_is_kept():
    class Unlucky(Net):
        def on_train_end(self):
            if torch.initial_seed() == 1:
                raise KeyError("unlucky")

    def with_loader_workers():
        return loader(num_workers=1), loader(200, 64)

    with pytest.raises(KeyError, match="unlucky"):
        run(Unlucky, with_loader_workers, arms=["erm"], jobs=2)
    assert [found.seed for found in StudyResult.load("out").runs] == [0]


def test_a_slurm_array_from_inside_an_allocation_equals_the_study_in_sequence(cluster, monkeypatch):
    run(seeds=1, out="sequence")
    for name in ("SLURM_JOB_ID", "SLURM_NTASKS", "SLURM_MEM_PER_CPU", "SLURM_CONF", "SBATCH_ACCOUNT"):
        monkeypatch.setenv(name, "2")
    run(seeds=1, out="cluster", slurm={"time": 7, "partition": "short"})
    assert outcome("cluster") == outcome("sequence")
    script = Path("submitted.txt").read_text()
    assert all(f"#SBATCH --{option}" in script for option in ("array=0-1", "time=7", "partition=short"))
    inherited = re.findall(r"^(?:SLURM|SBATCH)_\w+", Path("inherited.txt").read_text(), re.MULTILINE)
    assert sorted(inherited) == ["SBATCH_ACCOUNT", "SLURM_CONF"]
    assert os.environ["SLURM_NTASKS"] == "2"


@pytest.mark.parametrize(
    ("threads", "given", "asked"),
    [
        (None, {}, []),
        ("1", {}, ["cpus-per-task=1"]),
        ("1", {"cpus_per_task": 6}, ["cpus-per-task=6"]),
        ("1", {"cpus_per_gpu": 4, "gpus_per_task": 1}, ["cpus-per-gpu=4"]),
        ("1", {"additional_parameters": {"cpus-per-gpu": 4}}, ["cpus-per-gpu=4"]),
    ],
)
def test_cpus_are_asked_for_only_as_the_user_chose(threads, given, asked, cluster, monkeypatch):
    Path("bin/sbatch").write_text('#!/bin/bash\ncp "$1" submitted.txt\necho closed >&2\nexit 1\n')
    if threads is None:
        monkeypatch.delenv("OMP_NUM_THREADS")
    with pytest.raises(PMHError, match="sbatch refused the jobs: closed"):
        run(seeds=1, arms=["erm"], slurm={"time": 7, **given})
    assert re.findall(r"#SBATCH --(cpus.*)", Path("submitted.txt").read_text()) == asked


def test_runs_that_finished_after_their_study_was_killed_are_collected():
    finished = run(seeds=1)
    waiting = StudyResult.load("out")
    waiting.runs.clear()
    waiting.save("out")
    assert run(seeds=1).runs == finished.runs  # with their times, so they were not trained again


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"jobs": 0}, "`jobs`: got 0"),
        ({"slurm": {"time": 5}, "jobs": 2}, "array_parallelism"),
        ({"slurm": {"partition": "short"}}, "each run's limit in whole minutes"),
        ({"slurm": {"time": 5, "partion": "short"}}, "Did you mean 'partition'"),
        ({"slurm": {"time": 5, "cpus_per_task": 1, "cpus_per_gpu": 1}}, "but not both"),
        ({"slurm": {"time": 5}}, "sbatch or srun was not found"),
        ({"jobs": 2, "module": lambda lock=threading.Lock(): Net()}, "cannot be sent to another process"),  # noqa: B008
        ({"start_from": "none.ckpt"}, "`start_from`: .*none.ckpt does not exist"),
    ],
)
def test_mistakes_are_named(options, message, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(PMHError, match=message):
        run(**options)


def test_every_arm_starts_from_the_checkpoint():
    torch.save((trained := fit(Net())).state_dict(), "mine.pt")
    run(start_from="mine.pt", arms=["erm", "matched"], seeds=1, pmh={"weight": 0, "scheme": "paired"})
    expected = weights(fit(trained))
    for arm in ("erm", "matched"):
        (net := Net()).load_state_dict(torch.load(f"out/runs/{arm}-0/last.ckpt", weights_only=True)["state_dict"])
        torch.testing.assert_close(weights(net), expected)


def test_the_expected_time_is_printed_before_the_first_run(capsys):
    run(seeds=1)
    printed = capsys.readouterr().out
    assert printed.index("to train and score 2 runs") < printed.index("1/2")


def test_the_expected_time_adds_up_each_arms_pace():
    paces, runs = {"erm": Pace(10, 0.1, 500), "matched": Pace(20, 0.2, 500)}, {"erm": 5, "matched": 5}
    assert "about 15 min" in expected_time(paces, runs, 1)
    assert "about 5 min" in expected_time(paces, runs, 3)
    assert "about 2 min" in expected_time(paces, runs, 100)
    assert "15 min in all, up to 2 min a run" in expected_time(paces, runs, None)
    validated = {"erm": Pace(0, 3, 10, validation_batches=20)}  # a pass takes a third of a step
    assert "about 95 s" in expected_time(validated, {"erm": 1}, 1, ScoringWork(seconds=5, further_batches=40))
    assert "unknown length" in expected_time({"erm": Pace(1, 0.1, float("inf"))}, {"erm": 1}, 1)
