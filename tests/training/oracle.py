"""The default settings written out by hand: the ramp, the rows, the turns, the scaling and the weight."""

import math

import torch
from torch.nn import functional as F

from pmh_lightning.randomness import derive_seed, generator_for
from tests.callbacks.oracle import shared_batch_norm
from tests.support import Net, wobble


def alignment(gradient, features):
    covariance = features.T.cov()
    along = (gradient @ covariance * gradient).sum() / gradient.square().sum()
    return (along / (covariance.square().sum() / covariance.trace()) / 0.4).clamp(1 / 8, 1)


class DefaultsByHand(Net):
    """``Net`` under ``PMHCallback(Transform(wobble), seed=0)``, for one epoch. Only the rows' seed is borrowed."""

    def __init__(self, *between):
        super().__init__(*between)
        self.sensitivity = None

    def training_step(self, batch, batch_idx):
        x, y = batch
        generator = generator_for(x.device, derive_seed(0, self.global_rank, batch_idx))
        rows = torch.randperm(len(x), generator=generator, device=x.device)[: len(x) // 4]
        is_read, has_turn = batch_idx % 13 == 0, batch_idx % 4 == 0
        shared_batch_norm(self)
        with torch.random.fork_rng(devices=[]):
            features = self.backbone(x.index_copy(0, rows, wobble(x[rows])))
        with torch.no_grad():  # with the same dropout masks and batch statistics
            clean = self.backbone(x)
        loss = F.cross_entropy(self.head(features), y)
        if is_read:
            spread = (len(x) * features.detach().var(dim=0, correction=0).sum()).sqrt()
            (gradient,) = torch.autograd.grad(loss, features, retain_graph=True)
            reading = gradient.norm() * spread * alignment(gradient, features.detach())
            reading = self.all_gather(reading).mean()
            self.sensitivity = reading if self.sensitivity is None else (self.sensitivity + reading) / 2
        if is_read or not has_turn:
            return loss
        penalty = (F.normalize(features[rows]) - F.normalize(clean[rows])).square().sum(1).mean()
        ramp = min(1, self.global_step / (self.trainer.estimated_stepping_batches // 2))
        weight = (1 - math.cos(math.pi * ramp)) / 2 * self.sensitivity / (32 * penalty.detach().sqrt())
        return loss + 4 * weight * penalty
