"""The estimator for noise that prefers no direction, so that only its level is unknown."""

import math

from pmh_lightning._batches.reading import Rows
from pmh_lightning.errors import PMHError
from pmh_lightning.estimate import pairs
from pmh_lightning.estimate.groups import Residuals
from pmh_lightning.estimate.rows import FeatureFunction, read
from pmh_lightning.nuisance import Isotropic


def from_noise(clean: Rows, noisy: Rows, *, paired: bool = True, features: FeatureFunction | None = None) -> Isotropic:
    """Estimate the level of isotropic noise from clean and noisy samples.

    The PMH papers call this family D2.

    Args:
        clean: The clean samples, as a tensor of shape ``(samples, ...)``, a Dataset or a DataLoader.
        noisy: The same samples in the same order with noise or, if ``paired`` is False, any noisy samples.
        paired: Whether the two sides hold the same samples. If so, σ² is the mean square of their difference. If not,
            it is the variance that a coordinate gains, on average.
        features: A function of a batch's inputs, such as a ``LayerOutput``. If it is given, its results are used in
            place of the inputs.

    Returns:
        Isotropic noise with the estimated standard deviation σ.

    Raises:
        PMHError: If ``noisy`` shows no noise, or if paired sides differ in shape or number.

    Example:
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
            "`noisy` varies no more than `clean`, so there is no noise to estimate. Check that they are not the same, "
            "or swapped."
        )
    return Isotropic(math.sqrt(variance))


def _variance(name: str, source: Rows, features: FeatureFunction | None) -> float:
    residuals, total, count = Residuals(), 0.0, 0
    for batch in read(name, source, features):
        rows = residuals(batch.values)
        total, count = total + float(rows.double().square().sum()), count + rows.numel()
    if count == 0:
        raise PMHError(f"`{name}`: one sample has no variance. Give two samples or more.")
    return total / count
