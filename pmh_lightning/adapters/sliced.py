"""The sliced 2-Wasserstein distance, and the dependence and correlation that are built on it."""

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from pmh_lightning.randomness import generator_for

_TINY = 1e-12


def random_directions(count: int, width: int, generator: Generator) -> Tensor:
    """``(count, width)``, uniform on the sphere."""
    return F.normalize(torch.randn(count, width, generator=generator, device=generator.device), dim=1)


def sliced_wasserstein(x: Tensor, y: Tensor, directions: Tensor) -> Tensor:
    """The root mean, over ``directions``, of the squared 2-Wasserstein distance between the projections of two sets.

    Both are ``(batch, width)``.

    >>> sliced_wasserstein(torch.tensor([[0.0], [1.0]]), torch.tensor([[3.0], [2.0]]), torch.ones(1, 1))
    tensor(2.)
    """
    return _on_lines(directions @ x.T, directions @ y.T)


def dependence(x: Tensor, y: Tensor, directions: Tensor, shuffle: Tensor) -> Tensor:
    """The sliced distance between the pairs (x, y) and the pairs (x, y[shuffle]), without building either."""
    of_x, of_y = directions[:, : x.shape[1]] @ x.T, directions[:, x.shape[1] :] @ y.T
    return _on_lines(of_x + of_y, of_x + of_y[:, shuffle])


def wasserstein_correlation(x: Tensor, y: Tensor, projections: int, seed: int) -> Tensor:
    """D(x, y) / √(D(x, x) D(y, y)). The three share their random draws, so that it is exactly 1 where y is x."""

    def between(a: Tensor, b: Tensor) -> Tensor:
        generator = generator_for(a.device, seed)
        shuffle = torch.randperm(len(a), generator=generator, device=a.device)
        return dependence(a, b, random_directions(projections, a.shape[1] + b.shape[1], generator).to(a), shuffle)

    return between(x, y) / (between(x, x) * between(y, y)).sqrt()


def _on_lines(first: Tensor, second: Tensor) -> Tensor:
    """On a line, the best transport matches the points in order. The floor keeps the root's gradient finite."""
    return (first.sort().values - second.sort().values).square().mean().clamp_min(_TINY**2).sqrt()
