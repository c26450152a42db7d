"""A deployment's class shares, from a model's answers on its unlabelled samples."""

from torch import Tensor
from torch.nn import functional as F

_ROUNDS = 100


def likeliest_shares(logits: Tensor, prior: Tensor) -> Tensor:
    """Saerens, Latinne and Decaestecker's estimate (2002), for a model that was trained with the shares ``prior``."""
    ratios, shares = logits.double().softmax(dim=1) / prior, prior.double()
    for _ in range(_ROUNDS):
        counts = F.normalize(ratios * shares, p=1, dim=1).sum(dim=0)
        shares = (counts + prior) / (len(logits) + 1)
    return shares
