"""What linear probes say about a shift and the labels."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from pmh_lightning.estimate.signal import are_classes

_MOST_ROWS = 1024
_FEWEST_ROWS = 20
#: A probe that does less than this much better than a constant has nothing to lose.
_LEAST_SKILL = 0.1


def skill_under_shift(x: Tensor, delta: Tensor, y: Tensor) -> tuple[float | None, float | None]:
    """Two shares of a probe's skill: what is gone even after a fit to shifted samples, and what that fit wins back."""
    if (clean := _skill(x, y)) < _LEAST_SKILL:
        return None, None
    refitted, as_it_was = _skill(x + delta, y), _skill(x, y, tested_on=x + delta)
    return _lost(clean, refitted), min(max((refitted - as_it_was) / clean, 0.0), 1.0)


def skill_lost_to_one_rule(clean: tuple[Tensor, Tensor], shifted: tuple[Tensor, Tensor]) -> float | None:
    """The share of skill lost when one probe must serve both domains: none, if x means the same label in both."""
    count = min(len(clean[1]), len(shifted[1]), _MOST_ROWS // 2)
    # Half of each, so that the joint probe has as many samples as the separate ones.
    x, y = (torch.cat([a[: count // 2], b[: count // 2]]) for a, b in zip(clean, shifted, strict=True))
    apart = [_skill(inputs[:count], labels[:count]) for inputs, labels in (clean, shifted)]
    return _lost(sum(apart) / 2, _skill(x, y))


def _lost(before: float, after: float) -> float | None:
    return min(max(1 - after / before, 0.0), 1.0) if before >= _LEAST_SKILL else None


def _skill(inputs: Tensor, targets: Tensor, tested_on: Tensor | None = None) -> float:
    """Cross-validated, from 0 for the best constant to 1: scaled accuracy for classes, and R² for real targets."""
    from sklearn.linear_model import RidgeCV  # slow to import, and only the preflight needs it
    from sklearn.model_selection import KFold

    x, targets = inputs[:_MOST_ROWS].flatten(1).double(), targets[:_MOST_ROWS]
    y = F.one_hot(targets.flatten().unique(return_inverse=True)[1]) if are_classes(targets) else targets
    y = y.reshape(len(x), -1).double()
    if len(x) < _FEWEST_ROWS or not (spread := float(x.var(dim=0).sum())) or not y.var(dim=0).any():
        return 0.0
    probe = RidgeCV(alphas=spread * np.logspace(-4, 2, 7))
    tested, predicted = x if tested_on is None else tested_on[:_MOST_ROWS].flatten(1).double(), torch.empty_like(y)
    for train, test in KFold(4, shuffle=True, random_state=0).split(x):
        found = probe.fit(x[train].numpy(), y[train].numpy()).predict(tested[test].numpy())
        predicted[test] = torch.from_numpy(found).view(len(test), -1)
    if are_classes(targets):
        return float(1 - (predicted.argmax(dim=1) != y.argmax(dim=1)).double().mean() / (1 - y.mean(dim=0).max()))
    return float(1 - (predicted - y).square().sum() / (y - y.mean(dim=0)).square().sum())
