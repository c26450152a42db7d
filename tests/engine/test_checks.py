"""The checks of a second pass: they allow for a GPU's rounding and for no more, come early, and are never silent."""

import numpy as np
import pytest
import torch
from torch import distributed, nn
from torch.nn import functional as F

from benchmarks.breadth.architectures import ARCHITECTURES
from benchmarks.breadth.gpu_rounding import GpuRounding
from benchmarks.breadth.runs import PRECISIONS, RIGHT, outcomes
from pmh_lightning import PMH, PMHCallback
from pmh_lightning.errors import PMHError, PMHWarning
from pmh_lightning.nuisance import Isotropic, Transform
from tests.callbacks.oracle import shared_batch_norm
from tests.support import EXACT, History, Net, exact, fit, loader, rows, squared_distance, weights, wobble

QUICK = ["resnet18", "deeplabv3_mobilenet_v3_large", "levit_128s", "GAT", "GraphSAGE by to_hetero", "SchNet"]


@pytest.mark.parametrize("name", QUICK)
def test_real_architectures_are_read_rightly_at_every_precision(name):
    assert outcomes(ARCHITECTURES[name]) == dict.fromkeys(PRECISIONS, RIGHT)


@pytest.mark.parametrize("name", ["googlenet", "fasterrcnn_resnet50_fpn", "SegformerForSemanticSegmentation"])
def test_real_architectures_with_several_heads_are_read_rightly(name):
    assert outcomes(ARCHITECTURES[name], ("float32",)) == {"float32": RIGHT}


def deep(*last):
    """Without skip connections, each BatchNorm and ReLU magnifies a difference."""
    net = Net()
    blocks = [part for _ in range(30) for part in (nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU())]
    net.backbone = nn.Sequential(nn.Linear(6, 64), *blocks, nn.Linear(64, 8), *last)
    return net


def one_step(net, callback, precision):
    history = History()
    with GpuRounding():
        fit(net, callback, history, data=loader(512, 512), max_steps=1, precision=precision)
    return history["penalty"][0]


@pytest.mark.parametrize("options", [{}, {"scheme": "paired", "task_mix": 0.2}])
def test_a_deep_network_that_magnifies_a_gpus_rounding_is_accepted(options):
    rounding = one_step(deep(), PMHCallback(Isotropic(0), **EXACT | {"normalize": True} | options), "32-true")
    assert rounding**0.5 > 5e-3  # which a fixed tolerance for TF32 would refuse


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_randomness_that_is_not_replayed_does_not_pass_for_rounding(precision):
    class Noisy(nn.Module):
        generator = np.random.default_rng(0)

        def forward(self, x):
            return x * torch.from_numpy(self.generator.random(x.shape) > 0.5)

    with pytest.raises(PMHError, match="other features when it is run twice"):
        one_step(deep(Noisy()), exact(), precision)


def test_a_pass_that_depends_on_the_gradient_mode_does_not_pass_for_rounding():
    class Moody(nn.Module):
        def forward(self, x):
            return x if torch.is_grad_enabled() else 1.05 * x

    with pytest.raises(PMHError, match="other features when it is run twice"):
        one_step(Net(nn.BatchNorm1d(8), Moody()), exact(), "32-true")


@pytest.mark.filterwarnings("ignore:The penalty has been exactly zero")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_cpu_replays_batch_norm_bit_for_bit(precision):
    history = History()
    fit(deep(), PMHCallback(Isotropic(0), **EXACT), history, max_steps=1, precision=precision)
    assert history["penalty"] == [0]


class Counting(Net):
    """Its loss is scaled by a count that a second pass cannot put back."""

    def __init__(self):
        super().__init__()
        self.calls = np.zeros(1)

    def forward(self, x):
        self.calls += 1
        return super().forward(x)

    def training_step(self, batch, batch_idx):
        self.calls[:] = 0
        return F.cross_entropy(self(batch[0]), batch[1]) * float(self.calls[0])


def test_the_check_at_zero_delta_comes_before_the_warm_up():
    net = Counting()
    before = weights(net)
    with pytest.raises(PMHError, match="Even with δ = 0"):
        fit(net, exact(warmup=4))
    assert torch.equal(weights(net), before)


class Streaming(Net):
    def __init__(self):
        super().__init__()
        self.others = iter(range(100))

    def training_step(self, batch, batch_idx):
        next(self.others)
        return super().training_step(batch, batch_idx)


class Unsteady(Counting):
    generator = np.random.default_rng(0)

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (1 + self.generator.random())


class FromIterator(Net):
    def training_step(self, dataloader_iter):
        return super().training_step(next(dataloader_iter)[0], 0)


class Untriable(Net):
    def training_step(self, batch, batch_idx):
        assert not torch._C._len_torch_dispatch_stack(), "only the real step will do"
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("warmup", [0, 2])
@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (Streaming, "holds an iterator"),
        (Unsteady, "two plain steps"),
        (FromIterator, "dataloader_iter"),
        (Untriable, "only the real step will do"),
    ],
)
def test_a_check_that_cannot_be_made_says_so_once(kind, reason, warmup):
    with pytest.warns(PMHWarning, match=f"could not be checked.*{reason}") as caught:
        net = fit(kind(), exact(warmup=warmup))
    assert sum(warning.category is PMHWarning for warning in caught) == 1
    assert kind is not Streaming or next(net.others) == 8


def _sync_batch_norm_on_a_cpu():
    """torch has these kernels for GPUs alone. They follow the formulas in its documentation of SyncBatchNorm."""
    library = torch.library.Library("aten", "IMPL")

    def stats(x, eps):
        return x.mean(0), (x.var(0, correction=0) + eps).rsqrt()

    def gather(x, means, inverse_stds, running_mean, running_var, momentum, eps, counts):
        shares = (counts / counts.sum())[:, None]
        mean = (shares * means).sum(0)
        var = (shares * (inverse_stds**-2 - eps + (means - mean) ** 2)).sum(0)
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(var * counts.sum() / (counts.sum() - 1), momentum)
        return mean, (var + eps).rsqrt()

    def reduce(gradient, x, mean, inverse_std, *unused):
        total, centred = gradient.sum(0), (gradient * (x - mean)).sum(0)
        return total, centred, centred * inverse_std, total.clone()

    def backward(gradient, x, mean, inverse_std, weight, total, centred, counts):
        return weight * inverse_std * (gradient - (total + (x - mean) * inverse_std**2 * centred) / counts.sum())

    library.impl("batch_norm_stats", stats, "CPU")
    library.impl("batch_norm_gather_stats_with_counts", gather, "CPU")
    library.impl("batch_norm_elemt", lambda x, w, b, mean, inverse_std, eps: (x - mean) * inverse_std * w + b, "CPU")
    library.impl("batch_norm_backward_reduce", reduce, "CPU")
    library.impl("batch_norm_backward_elemt", backward, "CPU")
    torch._C._get_privateuse1_backend_name = lambda: "cpu"  # the layer checks for a device that it knows
    return library


SHARES = [slice(0, 3), slice(3, 12)]


def _train_one_rank(rank, scheme):
    distributed.init_process_group("gloo", store=distributed.FileStore("store", 2), rank=rank, world_size=2)
    kernels = _sync_batch_norm_on_a_cpu()  # noqa: F841 (they last as long as this name)
    net = nn.SyncBatchNorm.convert_sync_batchnorm(Net(nn.BatchNorm1d(8))).double()
    x, y = (part[SHARES[rank]] for part in rows(12))
    pmh = PMH(net, Transform(wobble), steps=1, scheme=scheme, **EXACT)
    pmh.loss(lambda batch: net.training_step(batch, 0), (x.double(), y)).backward()
    torch.save([p.grad for p in net.parameters()], f"gradients-{rank}.pt")


@pytest.mark.parametrize("scheme", ["mixed", "paired"])
def test_sync_batch_norm_is_replayed_where_ranks_hold_different_numbers_of_values(scheme):
    torch.multiprocessing.start_processes(_train_one_rank, (scheme,), nprocs=2, start_method="fork")
    net, (x, y) = Net(nn.BatchNorm1d(8)).double(), rows(12)
    shared_batch_norm(net)
    x = x.double()
    first = net.backbone(wobble(x) if scheme == "mixed" else x)
    second = net.backbone(x).detach() if scheme == "mixed" else net.backbone(wobble(x))
    for share in SHARES:
        loss = F.cross_entropy(net.head(first)[share], y[share]) + 0.7 * squared_distance(first[share], second[share])
        loss.backward(retain_graph=True)
    found = [a + b for a, b in zip(*(torch.load(f"gradients-{rank}.pt") for rank in range(2)), strict=True)]
    torch.testing.assert_close(found, [p.grad for p in net.parameters()])
