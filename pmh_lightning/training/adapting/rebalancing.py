"""How often to draw each of the deployment's samples, so that a batch has the source's class shares."""

import torch
from torch import Tensor

from pmh_lightning.estimate.shares import likeliest_shares

#: No sample is drawn over this many times as often as the median one, nor as rarely. A shift can pass for other shares.
_MOST_WEIGHT = 20
#: Of the kernel that counts a sample's neighbours, as a share of the mean squared distance between samples.
_BANDWIDTH = 0.1


def rebalancing_weights(as_deployed: Tensor, as_source: Tensor, source_shares: Tensor) -> Tensor:
    """From the samples' logits under the deployment's BatchNorm statistics, and under the source's.

    If only the class shares differ, the second give them, while the first make any shares look even. Under a shift the
    second collapse, and the first may spread one common class over several guesses. Its samples still lie close
    together, so their crowding joins that estimate. The one that leaves more information in the answers is taken.
    """
    if not all(x.isfinite().all() for x in (as_deployed, as_source, source_shares)):  # training has diverged
        return torch.ones(len(as_deployed))
    as_deployed, as_source, prior = as_deployed.double(), as_source.double(), source_shares.double().clamp_min(1e-6)
    shifted = (_limited(_by_shares(as_deployed, prior)) * _limited(_by_crowding(as_deployed, prior))).sqrt()
    unshifted = _limited(_by_shares(as_source, prior))
    return (shifted if _information(as_deployed, shifted) > _information(as_source, unshifted) else unshifted).float()


def _by_shares(logits: Tensor, prior: Tensor) -> Tensor:
    """Each sample's density in the source over that in the deployment, if only the class shares differ."""
    return 1 / (logits.softmax(dim=1) @ (likeliest_shares(logits, prior) / prior))


def _by_crowding(logits: Tensor, prior: Tensor) -> Tensor:
    """The source's share of a sample's class, over the count of its neighbours, which stands for the deployment's."""
    centred = logits - logits.mean(dim=1, keepdim=True)
    squared = torch.cdist(centred, centred).square()
    neighbours = (-squared / (_BANDWIDTH * squared.mean()).clamp_min(1e-12)).exp().sum(dim=1)
    return logits.softmax(dim=1) @ prior / neighbours


def _limited(weights: Tensor) -> Tensor:
    return (weights / weights.median()).clamp(1 / _MOST_WEIGHT, _MOST_WEIGHT)


def _information(logits: Tensor, weights: Tensor) -> float:
    """The mutual information between a sample that is drawn by these weights and its class."""
    p, chances = logits.softmax(dim=1), weights / weights.sum()
    return float(torch.special.entr(chances @ p).sum() - chances @ torch.special.entr(p).sum(dim=1))
