"""D2: no direction is preferred, so only the level is estimated."""

import math

from pmh_lightning._batches.reading import Rows
from pmh_lightning.errors import PMHError
from pmh_lightning.estimate import pairs
from pmh_lightning.estimate.groups import Residuals
from pmh_lightning.estimate.rows import FeatureFunction, read
from pmh_lightning.nuisance import Isotropic


def from_noise(clean: Rows, noisy: Rows, *, paired: bool = True, features: FeatureFunction | None = None) -> Isotropic:
    """D2: isotropic noise with the energy of ``noisy - clean``.

    Args:
        clean: As in ``from_pairs``.
        noisy: The same rows with noise or, unless ``paired``, any noisy rows.
        paired: If False, σ² is the variance that a coordinate gains, on average.
        features: As in ``from_pairs``.

    >>> import torch
    >>> from_noise(torch.zeros(2, 3), torch.full((2, 3), 0.5))
    Isotropic(sigma=0.5)
    """
    if paired:
        sums = [
            (float(d.double().square().sum()), d.numel())
            for d, _ in pairs.paired("clean", clean, "noisy", noisy, features)
        ]
        variance = sum(total for total, _ in sums) / sum(count for _, count in sums)
    else:
        variance = _variance("noisy", noisy, features) - _variance("clean", clean, features)
    if variance <= 0:
        raise PMHError(
            "noisy varies no more than clean, so there is no noise to estimate. Are they the same, or swapped?"
        )
    return Isotropic(math.sqrt(variance))


def _variance(name: str, source: Rows, features: FeatureFunction | None) -> float:
    residuals, total, count = Residuals(), 0.0, 0
    for batch in read(name, source, features):
        rows = residuals(batch.values)
        total, count = total + float(rows.double().square().sum()), count + rows.numel()
    if count == 0:
        raise PMHError(f"{name}: one row has no variance. Give more.")
    return total / count
