"""Between keypoints in a crop and a heatmap for each, at a quarter of its resolution."""

import torch
from torch import Tensor

STRIDE = 4
_SIGMAS_IN_HEIGHT = 32  # the usual two cells on a map of 64


def draw(points: Tensor, height: int, width: int) -> Tensor:
    """Gaussians ``(..., height, width)`` of peak 1 at points ``(..., 2)``, which are not rounded to a cell."""
    sigma = max(1, height / _SIGMAS_IN_HEIGHT)
    cells = points.float() / STRIDE - 0.5
    across, down = (
        torch.exp(-((torch.arange(side, device=points.device) - cells[..., axis, None]) / sigma).square() / 2)
        for axis, side in enumerate((width, height))
    )
    return down[..., :, None] * across[..., None, :]


def locate(heatmaps: Tensor) -> Tensor:
    """The peak of each map ``(..., height, width)`` as x, y and its value."""
    maps = heatmaps.float()
    value, cell = maps.flatten(-2).max(dim=-1)
    row, column = cell // maps.shape[-1], cell % maps.shape[-1]
    x = _between_cells(maps.take_along_dim(row[..., None, None], dim=-2).squeeze(-2), column)
    y = _between_cells(maps.take_along_dim(column[..., None, None], dim=-1).squeeze(-1), row)
    return torch.stack([STRIDE * (x + 0.5), STRIDE * (y + 0.5), value], dim=-1)


def _between_cells(profile: Tensor, peak: Tensor) -> Tensor:
    """The top of the parabola through three log values, which is exact for a Gaussian."""
    middle = peak.clamp(1, profile.shape[-1] - 2)
    around = middle[..., None] + torch.arange(-1, 2, device=peak.device)
    before, at, after = profile.take_along_dim(around, dim=-1).clamp_min(1e-10).log().unbind(-1)
    curvature = 2 * at - before - after
    top = torch.where(curvature > 0, middle + (after - before) / (2 * curvature), peak)
    return top.clamp(peak - 0.5, peak + 0.5)
