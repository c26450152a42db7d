"""A kernel model whose centres are training rows gives those rows away, so it is replaced by one that imitates it."""

import torch
from torch.nn import functional as F

from pmh_lightning._storage.stages import Affine, Chain, Ensemble, Stage
from pmh_lightning.domains.tables.stages import RandomSimilarities, Similarities

_FEWEST_CENTRES, _MOST_CENTRES = 512, 1024
#: The imitation is fitted at the rows, and at this many points between two of them for each centre.
_POINTS_A_CENTRE = 2
_RIDGE = 1e-8


def holds_rows(model: Stage) -> bool:
    return any(type(stage) is Similarities for stage in model.modules())


def without_rows(model: Stage) -> Stage:
    """With random centres in the place of rows. Of the rows, they depend only on the mean and the covariance."""
    if isinstance(model, Ensemble):
        return Ensemble([without_rows(member) for member in model.members], model.weights, model.of_classes)  # type: ignore[arg-type]
    if not isinstance(model, Chain):
        return model
    stages = [without_rows(stage) for stage in model.stages]  # type: ignore[arg-type]
    match stages:
        case [*front, Similarities() as kernel, Affine() as head] if holds_rows(kernel):
            return Chain(*front, *_imitation(kernel, head))
    return Chain(*stages)


def _imitation(kernel: Similarities, head: Affine) -> tuple[Stage, Stage]:
    rows, generator = kernel.centres, torch.Generator().manual_seed(0)
    count, mean = min(max(len(rows), _FEWEST_CENTRES), _MOST_CENTRES), rows.mean(dim=0)
    variances, axes = torch.linalg.eigh((rows - mean).T @ (rows - mean) / len(rows))
    drawn = mean + torch.randn(count, len(mean), generator=generator) * variances.clamp_min(0).sqrt() @ axes.T
    random = RandomSimilarities(F.normalize(drawn, dim=1), kernel.sharpness)
    first, second = torch.randint(len(rows), (2, _POINTS_A_CENTRE * count), generator=generator)
    points = torch.cat([rows, F.normalize(0.7 * rows[first] + 0.3 * rows[second], dim=1)])
    features, wanted = random(points).double(), (kernel(points) @ head.weight.T).double()
    gram = features.T @ features
    weight = torch.linalg.solve(gram + _RIDGE * gram.trace() * torch.eye(count), features.T @ wanted)
    return random, Affine(weight.T.float(), head.bias)
