"""One step of either scheme for any network, written with forward hooks and plain arithmetic."""

import copy

import torch
from torch import nn

from tests.support import squared_distance


def shared_batch_norm(model):
    """Makes each BatchNorm use, in its second call, the statistics of its first, and leave its running ones alone."""
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.forward = _SharedStatistics(layer)


class _SharedStatistics:
    def __init__(self, layer):
        self.layer, self.statistics = layer, None

    def __call__(self, x):
        layer, shape = self.layer, (-1,) + (1,) * (x.ndim - 2)
        if self.statistics is None:
            type(layer).forward(layer, x.detach().clone())  # for the running statistics
            others = [d for d in range(x.ndim) if d != 1]
            mean, var = self.statistics = x.mean(others).view(shape), x.var(others, correction=0).view(shape)
        else:
            (mean, var), self.statistics = self.statistics, None
        x = (x - mean) / (var + layer.eps).sqrt()
        x = x * layer.weight.view(shape) + layer.bias.view(shape) if layer.affine else x
        return getattr(layer, "act", nn.Identity())(x)  # timm puts the activation inside the layer


def step_by_hand(module, scheme, run, weight=0.7):
    """A copy of ``module`` after one step. ``run(module, perturbed)`` gives the task loss and φ."""
    module = copy.deepcopy(module).train()
    shared_batch_norm(module)
    torch.manual_seed(7)
    loss, first = run(module, scheme == "mixed")
    torch.manual_seed(7)
    with torch.set_grad_enabled(scheme == "paired"):
        _, second = run(module, scheme == "paired")
    (loss + weight * squared_distance(first, second)).backward()
    module.configure_optimizers().step()
    return module
