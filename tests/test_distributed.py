"""Two real processes: over NCCL where there are two GPUs, and over gloo elsewhere."""

import json
import os
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

from pmh_lightning import PMH, GeometryMonitor, PMHCallback
from pmh_lightning.callbacks import VAT, AdversarialTraining, DeepCORAL, GroupDRO
from pmh_lightning.estimate import PGD, Estimated
from pmh_lightning.metrics import TDI, Drift, LayoutTDI, functional
from pmh_lightning.nuisance import Isotropic, Subspace, Transform
from pmh_lightning.study import study
from tests.callbacks.oracle import shared_batch_norm
from tests.callbacks.test_adapting import accuracy, blobs, normalised
from tests.callbacks.test_baselines import InParts, with_sites
from tests.callbacks.test_schemes import schemes
from tests.callbacks.test_steps import Adversarial
from tests.support import ByHand, Net, assert_same_training, exact, fit, loader, rows, trainer, weights, wobble
from tests.training.oracle import DefaultsByHand

HAS_GPUS = torch.cuda.device_count() >= 2
ACCELERATOR = "cuda" if HAS_GPUS else "cpu"


def two_processes(start_method="spawn" if HAS_GPUS else "fork", **options):
    """Forking is how ``ddp_notebook`` starts, and saves importing torch twice for each test."""
    return {"accelerator": ACCELERATOR, "devices": 2, "strategy": DDPStrategy(start_method=start_method, **options)}


def from_each_rank(name):
    return [torch.load(f"{name}-{rank}.pt", map_location="cpu", weights_only=True) for rank in range(2)]


@schemes
@pytest.mark.parametrize("options", [{}, {"static_graph": True}])
def test_two_processes_give_the_parameters_of_one_on_the_joined_batch(scheme, options):
    found = fit(Net(), exact(scheme), data=loader(batch_size=4), **two_processes(**options))
    order = torch.utils.data.DistributedSampler(range(32), 1, 0)  # Lightning shuffles once it shards
    joined = DataLoader(loader().dataset, 8, sampler=order)
    assert_same_training(found, fit(ByHand(scheme), data=joined))


@pytest.mark.parametrize("layers", [[], [nn.BatchNorm1d(8), nn.Dropout(0.2)]], ids=["plain", "batch norm and dropout"])
def test_the_default_settings_under_ddp_equal_a_hand_written_module(layers):
    if HAS_GPUS and layers:
        pytest.skip("the hand-written module repeats only the CPU's dropout masks")
    options = {"data": loader(2 * 8 * 30), "max_epochs": 1, "accumulate_grad_batches": 2}
    found = fit(Net(*layers), PMHCallback(Transform(wobble), seed=0), **options, **two_processes())
    assert_same_training(found, fit(DefaultsByHand(*layers), **options, **two_processes()), atol=2e-5)


def _train_in_an_own_loop(fabric):
    model = Net(nn.BatchNorm1d(8))
    wrapped, optimizer = fabric.setup(model, model.configure_optimizers())
    data = DataLoader(loader(2 * 8 * 30).dataset, 8, sampler=DistributedSampler(range(2 * 8 * 30)))
    pmh = PMH(wrapped, Transform(wobble), steps=len(data), seed=0)
    for batch in data:
        optimizer.zero_grad()
        fabric.backward(pmh.loss(lambda batch: nn.functional.cross_entropy(wrapped(batch[0]), batch[1]), batch))
        optimizer.step()
    torch.save(weights(model), f"weights-{fabric.global_rank}.pt")


@pytest.mark.skipif(HAS_GPUS, reason="a process that has used CUDA cannot be forked")
def test_an_own_loop_under_fabrics_ddp_equals_the_hand_written_module():
    L.Fabric(accelerator="cpu", devices=2, strategy="ddp_fork").launch(_train_in_an_own_loop)
    expected = fit(DefaultsByHand(nn.BatchNorm1d(8)), data=loader(2 * 8 * 30), max_epochs=1, **two_processes())
    torch.testing.assert_close(from_each_rank("weights"), [weights(expected)] * 2, atol=2e-5, rtol=0)


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_notebook"])
def test_the_named_strategies_work_with_accumulation(strategy):
    if HAS_GPUS and strategy == "ddp_notebook":
        pytest.skip("a process that has used CUDA cannot be forked")
    options = {"accelerator": ACCELERATOR, "devices": 2, "strategy": strategy, "accumulate_grad_batches": 2}
    expected = fit(ByHand("mixed"), **options | two_processes())
    assert_same_training(fit(Net(), exact(), GeometryMonitor(), **options), expected)


def test_batch_norm_under_ddp_equals_a_hand_written_module():
    expected = ByHand("paired", nn.BatchNorm1d(8))
    shared_batch_norm(expected)
    found = fit(Net(nn.BatchNorm1d(8)), exact("paired"), **two_processes())
    torch.testing.assert_close(found.state_dict(), fit(expected, **two_processes()).state_dict())


def test_manual_optimisation_under_ddp_equals_a_hand_written_module():
    found = fit(Adversarial(), exact(), **two_processes(find_unused_parameters=True))  # as any two optimisers need
    assert_same_training(found, fit(Adversarial("mixed"), **two_processes(find_unused_parameters=True)))


@schemes
def test_a_static_graph_allows_steps_with_and_without_the_penalty(scheme):
    def train(**options):
        callback = PMHCallback(Isotropic(0.3), scheme=scheme, warmup=1, seed=0)
        return fit(Net(nn.Dropout(0.2)), callback, data=loader(batch_size=4), **two_processes(**options))

    L.seed_everything(0)  # so that spawned processes draw the same dropout both times
    assert_same_training(train(static_graph=True), train())


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_GPUS, reason="SyncBatchNorm needs two GPUs")
@schemes
def test_sync_batch_norm_equals_one_process_on_the_joined_batch(scheme):
    found = fit(
        Net(nn.BatchNorm1d(8)), exact(scheme), data=loader(batch_size=4), sync_batchnorm=True, **two_processes()
    )
    joined = DataLoader(loader().dataset, 8, sampler=torch.utils.data.DistributedSampler(range(32), 1, 0))
    assert_same_training(found, fit(Net(nn.BatchNorm1d(8)), exact(scheme), data=joined), 1e-4)


class KeepsNoise(Net):
    """On zeros, what the backbone is given is δ."""

    def on_fit_start(self):
        self.noise = []

    def training_step(self, batch, batch_idx):
        return super().training_step((batch[0] if self.sees_data else torch.zeros_like(batch[0]), batch[1]), batch_idx)

    def forward(self, x):
        if torch.is_grad_enabled():
            self.noise.append(x.detach().clone())
        return super().forward(x)

    def on_train_end(self):
        state = self.trainer.callbacks[-1].state_dict()
        torch.save({"noise": torch.cat(self.noise), "signal": state["signal"]}, f"seen-{self.global_rank}.pt")


class SeedsEachRank(L.Callback):
    def setup(self, trainer, pl_module, stage):
        torch.manual_seed(trainer.global_rank)


def test_ranks_draw_different_noise_in_one_wrong_subspace_even_if_their_global_seeds_differ():
    net = KeepsNoise()
    net.sees_data = False
    callback = PMHCallback(Subspace(torch.eye(6)[:2], 1), arm="wrong", fraction=1)
    trainer(SeedsEachRank(), callback, **two_processes()).fit(net, loader())
    first, second = (seen["noise"] for seen in from_each_rank("seen"))
    assert torch.cdist(first, second).min() > 0
    assert torch.linalg.matrix_rank(torch.cat([first, second]), rtol=1e-4) == 2


def test_ranks_share_one_estimate_of_the_signal():
    net = KeepsNoise()
    net.sees_data = True
    fit(net, PMHCallback(Isotropic(0.1), arm="signal"), **two_processes())
    x, y = rows()
    for seen in from_each_rank("seen"):
        basis = seen["signal"][""]["basis"]
        differences = torch.stack([x[y == c].mean(0) - x[y == 0].mean(0) for c in (1, 2)])
        torch.testing.assert_close(basis.T @ basis, torch.linalg.pinv(differences) @ differences)


class KeepsState(Net):
    def on_train_end(self):
        torch.save(self.state_dict(), f"state-{self.global_rank}.pt")


def test_a_resumed_run_is_bit_identical_on_every_rank(tmp_path):
    def train(*callbacks, **options):
        callback = PMHCallback(Subspace(torch.eye(6)[:2], 0.5), arm="wrong", fraction=0.3)
        fitted = trainer(callback, *callbacks, max_epochs=4, enable_checkpointing=bool(callbacks), **two_processes())
        fitted.fit(KeepsState(), loader(), **options)
        return from_each_rank("state")

    straight = train(ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    torch.manual_seed(99)
    torch.testing.assert_close(train(ckpt_path=tmp_path / "epoch=1.ckpt", weights_only=True), straight, atol=0, rtol=0)


class Shard(IterableDataset):
    """The first ``count`` of 21 rows on rank 0, and the rest on rank 1."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        part = slice(self.count) if torch.distributed.get_rank() == 0 else slice(self.count, None)
        return zip(*(column[part] for column in rows(21)), strict=True)


class Measuring(Net):
    def __init__(self):
        super().__init__()
        self.metrics = nn.ModuleList([TDI(), Drift(), LayoutTDI()])

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self(x)
        for metric in self.metrics[:2]:
            metric.update([x, x[:, :2]], [wobble(x), -x[:, :2]])
        self.metrics[2].update(x, y)

    def on_validation_epoch_end(self):
        torch.save([metric.compute() for metric in self.metrics], f"metrics-{self.global_rank}.pt")


@pytest.mark.parametrize("rows_on_rank_0", [13, 21, 0])
def test_metrics_and_the_monitor_are_right_on_uneven_shards_and_with_an_empty_one(rows_on_rank_0):
    def monitored(data, **options):
        measuring = trainer(GeometryMonitor(Transform(wobble)), **options)
        (logged,) = measuring.validate(Measuring(), data, verbose=False)
        return logged["val/drift"], logged["val/layout_tdi"]

    expected = monitored(loader(21))
    assert monitored(DataLoader(Shard(rows_on_rank_0), 4), **two_processes()) == pytest.approx(expected, rel=1e-5)
    x, y = rows(21)
    layers = [x, x[:, :2]], [wobble(x), -x[:, :2]]
    for values in from_each_rank("metrics"):
        torch.testing.assert_close(
            values, [functional.tdi(*layers), functional.drift(*layers), functional.layout_tdi(x, y)]
        )


@pytest.mark.parametrize("count", [21, 17])
def test_the_monitor_does_not_count_the_row_that_the_sampler_repeats(count):
    def monitored(**options):
        (logged,) = trainer(GeometryMonitor(Transform(wobble)), **options).validate(Net(), loader(count), verbose=False)
        return logged["val/drift"], logged["val/layout_tdi"]

    assert monitored(**two_processes()) == pytest.approx(monitored(), rel=1e-5)


def three_loaders():
    return loader(), loader(9), loader(21)


def test_a_study_runs_in_processes_that_it_starts(tmp_path):
    options = {"arms": ["erm"], "seeds": 1, "shift": Transform(wobble)}
    found = study(Net, three_loaders, Isotropic(1), out="ddp", trainer={"max_epochs": 1, **two_processes()}, **options)
    net = Net()
    net.load_state_dict(torch.load("ddp/runs/erm-0/last.ckpt", weights_only=True)["state_dict"])
    x, y = rows(21)
    assert found.runs[0].metrics["shifted"] == pytest.approx((net(wobble(x)).argmax(1) == y).float().mean().item())
    assert found.runs[0].metrics["layout_tdi"] == pytest.approx(
        functional.layout_tdi(net.backbone(x), y).item(), rel=1e-4
    )


def test_pmh_study_runs_under_ddp_and_only_rank_0_writes_and_prints(tmp_path):
    command = [sys.executable, "-m", "pmh_lightning", "study", "digits", "--out", "out", "--seeds", "1"]
    command += ["--arms", "erm", "matched", "signal", "--trainer.max_epochs", "2", "--trainer.devices", "2"]
    command += ["--trainer.strategy", "ddp", "--trainer.accelerator", ACCELERATOR]
    printed = subprocess.check_output(command, text=True, timeout=300, env={**os.environ, "OMP_NUM_THREADS": "1"})
    assert printed.count("too few seeds to tell") == 1
    runs = json.loads(Path("out/study.json").read_text())["runs"]
    assert [run["arm"] for run in runs] == ["erm", "matched", "signal"]
    assert runs[0]["metrics"]["clean"] > 0.6
    assert len(list(Path("out/runs/matched-0").glob("events.*"))) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


class KeepsEstimate(L.Callback):
    def on_train_end(self, trainer, module):
        torch.save(trainer.callbacks[0].estimate.basis, f"estimate-{trainer.global_rank}.pt")


@pytest.mark.filterwarnings("ignore:Preflight")
def test_every_rank_takes_the_first_ones_estimate():
    class Data(Net):
        def target(self):
            return rows()[0] + 3 * torch.eye(6)[self.global_rank]

    fit(Data(), PMHCallback(Estimated("pairs", target="target", refresh=1)), KeepsEstimate(), **two_processes())
    for basis in from_each_rank("estimate"):
        torch.testing.assert_close(basis.abs(), torch.eye(6)[:1])


@pytest.mark.parametrize(
    "make",
    [
        lambda: GroupDRO(2, 3, step_size=0.3),
        lambda: AdversarialTraining(PGD(0.1, 2, random_start=False)),
        lambda: exact(penalty="jvp"),
    ],
    ids=["GroupDRO", "PGD", "jvp"],
)
def test_baselines_and_products_in_two_processes_equal_one_on_the_joined_batch(make):
    joined = with_sites(sampler=torch.utils.data.DistributedSampler(range(32), 1, 0))
    assert_same_training(
        fit(InParts(), make(), data=with_sites(4), **two_processes()), fit(InParts(), make(), data=joined)
    )


def test_a_study_with_an_estimate_and_baselines_runs_in_two_processes():
    x = rows()[0]
    nuisance = Estimated("pairs", target=x + torch.eye(6)[5])
    baselines = {"vat": VAT(0.5), "coral": DeepCORAL(2 * x)}
    options = {"arms": ["projection", *baselines], "baselines": baselines, "seeds": 1}
    found = study(
        Net, lambda: (loader(), loader(50)), nuisance, out="out", trainer={"max_epochs": 1} | two_processes(), **options
    )
    assert found.preflight["coverage"].value == pytest.approx(1)
    assert [run.metrics["drift"] < 1e-5 for run in found.runs] == [True, False, False]


def test_two_processes_adapt_to_a_deployment():
    data, field = DataLoader(TensorDataset(*blobs(1280)), 32), blobs(200, offset=4, seed=1)[0]
    adapted = fit(normalised(), PMHCallback(unlabelled=field), data=data, max_epochs=5, **two_processes())
    assert accuracy(adapted, *blobs(1000, offset=4, seed=2)) > 0.92
