"""Layers with the effects and the unusual calls that real models have. Each maps 8 numbers a row to 8."""

import copy
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.support import Net

CALLS = []


class Momentum(nn.Module):
    """Moves a frozen copy towards its own weights, in one of the ways in which people write that."""

    def __init__(self, how):
        super().__init__()
        self.how, self.online = how, nn.Linear(8, 8)
        self.target = nn.Linear(8, 8).requires_grad_(False)

    def forward(self, x):
        with torch.no_grad():
            if self.how == "assigned":
                self.target.weight.data = 0.5 * self.target.weight.data + 0.5 * self.online.weight.data
            elif self.how == "through data":
                self.target.weight.data.lerp_(self.online.weight.data, 0.5)
            else:
                torch._foreach_lerp_(list(self.target.parameters()), list(self.online.parameters()), 0.5)
        return self.online(x) + self.target(x)


class NowAndThen(nn.Linear):
    """Has no effect on the first batch, so no trace shows one."""

    def __init__(self):
        super().__init__(8, 8)
        self.calls = 0
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        self.calls += 1
        if self.calls % 3 == 0:
            self.scale.mul_(0.8)
        return super().forward(x) * self.scale.clone()


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(16, 8))
        self.total = torch.zeros(8)

    def forward(self, x):
        seen = x + self.keys.mean(0)
        self.keys = torch.cat([x.detach(), self.keys])[:16]
        self.total += x.detach().sum(0)
        return seen


class SizedByFirstBatch(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.is_ready = nn.Parameter(torch.zeros(8)), False

    def forward(self, x):
        if not self.is_ready:
            self.shift.data.copy_(-x.mean(0))
            self.is_ready = True
        return x + self.shift


class Renormalised(nn.Linear):
    """Writes into a weight that learns, as an embedding with ``max_norm`` does."""

    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x):
        with torch.no_grad():
            self.weight.mul_(0.95)
        return super().forward(x)


class Carried(nn.Module):
    def __init__(self):
        super().__init__()
        self.helper = SimpleNamespace(hidden=torch.zeros(8))

    def forward(self, x):
        x = x + self.helper.hidden
        self.helper.hidden = x.detach().mean(0).tanh()
        CALLS.append(len(x))
        return x


class Forces(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x):
        x = x if x.requires_grad else x.requires_grad_()
        return x + torch.autograd.grad(super().forward(x).tanh().sum(), x, create_graph=True)[0]


class GhostNorm(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(8)

    def forward(self, x, *, parts=2):
        return torch.cat([nn.BatchNorm1d.forward(self, part) for part in x.chunk(parts)])


class WrittenOutNorm(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(8)

    def forward(self, x):
        self.running_mean.lerp_(x.detach().mean(0), 0.1)
        return (x - x.mean(0)) * self.weight


class Dropped(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x):
        return x if np.random.rand() < 0.5 else x + super().forward(x)


class Checkpointed(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x):
        return checkpoint(lambda z: F.linear(z, self.weight, self.bias).tanh(), x, use_reentrant=False)


class Snapshotting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.frozen = nn.Linear(8, 8), []

    def forward(self, x):
        self.frozen = [*self.frozen[:1], copy.deepcopy(self.layer).requires_grad_(False)]
        return self.layer(x) + self.frozen[0](x)


class InAnArray(nn.Module):
    """Nothing can put its state back, and the features do not show that."""

    def __init__(self):
        super().__init__()
        self.rows = np.zeros(1)

    def forward(self, x):
        self.rows += len(x)
        return x


class Recorder:
    def __init__(self):
        self.outputs = []

    def __call__(self, module, inputs, output):
        self.outputs.append(output)


def hooked(kind):
    layer, recorder = nn.Linear(8, 8), Recorder()
    hooks = {
        "recorder": recorder,
        "closure": lambda module, inputs, output: recorder.outputs.append(output),
        "changing": lambda module, inputs, output: recorder(module, inputs, output) or 2 * output,
    }
    layer.register_forward_hook(hooks[kind])
    layer.recorded = lambda: recorder.outputs
    return layer


PARTS = {
    "momentum, assigned": lambda: Momentum("assigned"),
    "momentum, through data": lambda: Momentum("through data"),
    "momentum, foreach": lambda: Momentum("foreach"),
    "now and then": NowAndThen,
    "queue": Queue,
    "sized by the first batch": SizedByFirstBatch,
    "renormalised": Renormalised,
    "carried": Carried,
    "forces": Forces,
    "ghost norm": GhostNorm,
    "written-out norm": WrittenOutNorm,
    "batch norm": lambda: nn.BatchNorm1d(8),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
    "dropout": lambda: nn.Dropout(0.2),
    "dropped": Dropped,
    "checkpointed": Checkpointed,
    "snapshotting": Snapshotting,
    "lazy": lambda: nn.LazyLinear(8),
    "hook, recorder": lambda: hooked("recorder"),
    "hook, closure": lambda: hooked("closure"),
    "hook, changing": lambda: hooked("changing"),
}
UNSUPPORTED = {"in an array": InAnArray}


class Assembled(Net):
    """Its loss also reads what the hooks and the arrays kept, so that a pass too many would show in the weights."""

    def __init__(self, names):
        super().__init__()
        torch.manual_seed(2)
        np.random.seed(2)
        CALLS.clear()
        parts = [layer for name in names for layer in ((PARTS | UNSUPPORTED)[name](), nn.Tanh())]
        self.backbone = nn.Sequential(nn.Linear(6, 8), *parts, nn.Linear(8, 8))

    def training_step(self, batch, batch_idx):
        before = [part.rows[0] for part in self.backbone if isinstance(part, InAnArray)]
        loss = super().training_step(batch, batch_idx)
        after = [part.rows[0] for part in self.backbone if isinstance(part, InAnArray)]
        for outputs in (part.recorded() for part in self.backbone if hasattr(part, "recorded")):
            loss = loss + outputs[-1].square().sum() / (20 * len(outputs))
        return loss * (1 + (sum(after) - sum(before)) / 16)

    def everything(self):
        totals = [part.total for part in self.backbone if isinstance(part, Queue)]
        return dict(self.state_dict()), totals, list(CALLS)
