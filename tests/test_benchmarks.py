"""That the benchmark runs and measures what it says. Its targets are not tests."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import gpu, subspace
from benchmarks.__main__ import main
from benchmarks.meter import counted, peak_growth
from benchmarks.steps import measure
from benchmarks.tasks import records
from benchmarks.workloads import mlp
from tests.test_audit import study_of_cifar


def test_peak_memory_is_that_of_the_tensors_alive_at_once():
    peaks = []
    with peak_growth(torch.device("cpu"), peaks.append):
        kept = torch.empty(1000)
        for _ in range(3):
            torch.empty(5000)
    assert peaks == [kept.nbytes + 4 * 5000]


@pytest.mark.parametrize(
    ("variant", "rows_a_step"),
    [
        ("plain", 8),
        ("erm", 8),
        ("warm-up", 8),
        ("default", 8.5),
        ("batches", 10),
        ("rows", 10),
        ("batches by hand", 10),
        ("paired", 16),
        ("paired by hand", 16),
        ("authors", 24),
    ],
)
def test_each_variant_runs_the_rows_that_it_should(variant, rows_a_step):
    def rows_run(rounds):
        workload, count = mlp(8), np.zeros(1)  # the callback would wind back a list
        workload.backbone.register_forward_pre_hook(lambda module, args: count.fill(count[0] + len(args[0])))
        assert len(measure(workload, [variant], rounds, "cpu", compile=False).seconds[variant]) == rounds
        return count[0]

    assert rows_run(8) - rows_run(4) == 4 * rows_a_step


def test_the_command_prints_its_tables(capsys):
    pytest.importorskip("torch_geometric")
    options = "--batch-size 2 --cycles 1 --device cpu --variants default paired --out figures.json"
    for model in ("gin", "mlp"):
        main(["--models", model, *options.split()])
    printed = capsys.readouterr().out
    assert all(
        row in printed for row in ("| default |", "| paired / paired by hand |", "gin, 2 samples | mlp, 2 samples |")
    )


def test_operations_are_counted_in_both_directions():
    x, counts = torch.ones(2, requires_grad=True), []
    with counted(counts.append):
        y = x.sin().cos()
    with counted(counts.append):
        torch.autograd.grad(y, x, x)
    assert counts == [2, 5]  # the derivatives take a sine, a negation, a cosine and two products


def test_a_subspaces_basis_is_measured_at_its_size():
    assert subspace.table(torch.device("cpu")).rows[0][:3] == ["64", "3×224×224", "38.5"]


def test_the_command_for_a_gpu_marks_what_it_had_no_time_for(capsys):
    assert gpu.main(["--device", "cpu", "--models", "mlp", "--seconds", "0"]) == 1
    assert capsys.readouterr().out.count("| out of time |") == 2


@pytest.mark.skipif(sys.platform != "linux", reason="it reads memory from /proc")
def test_the_generated_indexes_are_read_and_scored(capsys):
    indexes = pytest.importorskip("benchmarks.indexes")
    indexes.main(["--scale", "0.01"])
    printed = capsys.readouterr().out
    assert all(f"| {task} |" in printed for task in indexes.TASKS)
    assert "| imagenet | 12,552 / 260 / 500 |" in printed


def test_shuffled_windows_are_put_back_in_the_order_of_their_recording():
    copies = pytest.importorskip("benchmarks.tasks.copies")
    recordings = torch.randn(2, 3, 24).unfold(2, 8, 4).permute(0, 2, 1, 3).flatten(0, 1).numpy()
    shuffled = np.random.default_rng(0).permutation(10)
    found = shuffled[copies.as_recorded(recordings[shuffled])].reshape(2, 5)
    assert sorted(found.tolist()) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]


def kept(name, result):
    for run in result.runs:
        run.metrics.update(shifted=run.metrics["shifted/noise_0.1"], drift=0.1)
    records.write(result, Path(f"kept/{name}.json"))


def test_a_tasks_table_and_its_claims_come_from_the_kept_figures():
    kept("cifar10", study_of_cifar({"erm": (0.4, 1.1), "matched": (0.9, 0.9)}, name=None))
    kept("cifar10_authors", authors := study_of_cifar(train_rows=100))
    task, shifts, claims = records.tables(Path("kept"))
    assert [[cell[:5] for cell in row] for row in shifts.rows] == [["noise", "0.401", "0.901", "0.801"]]
    assert [(row[0], row[2][:5], row[5][:6]) for row in task.rows] == [
        ("erm", "0.401", "+0.500"),
        ("matched", "0.901", ""),
        ("the authors' recipe", "0.801", "+0.100"),
    ]
    assert [row[-1] for row in claims.rows][-2:] == ["holds (reduced)", "not comparable"]

    authors.runs = [run for run in authors.runs if run.arm != "erm"]
    kept("cifar10_authors", authors)
    marks = {row[1]: row[-1] for row in list(records.tables(Path("kept")))[-1].rows}
    assert marks["accuracy at σ = 0.1"] == "holds (reduced)", "plain training lends its scores"
    assert "layout TDI" not in marks, "but not its geometry, which is read at other layers"


def test_a_rerun_of_a_task_can_keep_plain_training(monkeypatch):
    command = pytest.importorskip("benchmarks.tasks.__main__")
    kept("cifar10", study_of_cifar({"erm": (0.4, 1.1), "matched": (0.5, 0.9)}, name=None))
    started, rerun = [], study_of_cifar({"matched": (0.9, 0.9)}, name=None)
    monkeypatch.setattr(command.subprocess, "run", lambda words, check: started.append(" ".join(words)))
    monkeypatch.setattr(command.StudyResult, "load", lambda folder: rerun)
    command.main(["cifar10", "--data=data", "--results=kept", "--recipes", "default", "--keep-plain"])
    assert "--arms augment augment_full matched --out" in started[0]
    means = records.read(Path("kept/cifar10.json")).means("shifted/noise_0.1")
    assert {arm: found.mean for arm, found in means.items()} == pytest.approx({"erm": 0.4, "matched": 0.9}, abs=0.01)


def test_the_authors_recipe_at_another_size_is_not_compared_with_our_arms():
    kept("cifar10", study_of_cifar({"erm": (0.4, 1.1), "matched": (0.9, 0.9)}, name=None))
    shorter = study_of_cifar()
    for run in shorter.runs:
        run.metrics["clean"] -= 0.1
    kept("cifar10_authors", shorter)
    arms = {table.name: [row[0] for row in table.rows] for table in records.tables(Path("kept"))}
    assert (arms["cifar10"], arms["cifar10_authors"]) == (["erm", "matched"], shorter.arms)


def test_an_adapters_share_and_ceiling_are_of_the_accuracy_that_the_nuisance_costs():
    limits = pytest.importorskip("benchmarks.adapter_limits")
    (table,) = limits.tables({"noise": {"trial": {"none": [0.9, 0.5], "adapter": [0.88, 0.7], "ceiling": 0.8}}})
    assert table.rows == [["trial", "90.0", "50.0", "88.0", "70.0", "50.0", "75.0"]]


def test_the_benchmark_of_corruptions_runs_each_kind_of_method_and_resumes(monkeypatch, capsys):
    corruptions = pytest.importorskip("benchmarks.corruptions")
    images, labels = torch.randint(256, (40, 3, 32, 32), dtype=torch.uint8), torch.arange(40) % 10
    monkeypatch.setattr("pmh_tasks.cifar10.files.find", lambda root: root)
    monkeypatch.setattr("pmh_tasks.cifar10.files.read", lambda source: ((images, labels), (images, labels)))
    monkeypatch.setitem(corruptions.SIZES, "reduced", corruptions.Size(corruptions.five_layers, 3, None))
    for kind in corruptions.KINDS:  # the published layout, with the clean images in each file
        np.save(f"{kind}.npy", images.permute(0, 2, 3, 1).numpy())
    np.save("labels.npy", labels.byte().numpy())
    options = "--corrupted . --size reduced --seeds 1 --workers 0 --methods plain pmh augmix_jsd --results"
    corruptions.main([*options.split(), "first.json"])
    corruptions.main([*options.split(), "resumed.json"])  # from the checkpoints, whose clocks have stopped
    first, resumed = (json.loads(Path(name).read_text())["reduced"] for name in ("first.json", "resumed.json"))
    assert first == resumed
    assert [run["clean"] == run["corrupted"] for (run,) in first.values()] == [True] * 3
    assert "| PMHCallback() | 1 |" in capsys.readouterr().out
