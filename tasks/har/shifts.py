import math

import torch
from torch import Tensor

from pmh_lightning.estimate import Estimated
from pmh_lightning.nuisance import Sum

# Standard deviations for each axis, at a level of 1.
_TILT = math.radians(5)
_GAIN = 0.05
_BIAS = 0.05


def drifted(level: float, item: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The phone sits askew, and each axis of its accelerometer and gyroscope has a wrong gain and a bias.

    The body's acceleration is the total less a low-pass filter's gravity, so it shares the gain but has no bias.
    """
    signals, *rest = item
    x, y, z = (level * _TILT * torch.randn(3)).tolist()
    rotation = torch.linalg.matrix_exp(torch.tensor([[0, -z, y], [z, 0, -x], [-y, x, 0]]))
    gain = (1 + level * _GAIN * torch.randn(2, 3, 1))[[0, 0, 1]]
    bias = level * _BIAS * torch.randn(3, 3, 1)
    bias[0] = 0
    return (gain * (rotation @ signals.unflatten(0, (3, 3))) + bias).flatten(0, 1), *rest


def subject_and_sensor_drift(rank: int = 8, refresh: int | None = 5) -> Sum:
    """Make a nuisance from how a layer's channels move between windows and between subjects, within an activity.

    Args:
        rank: The number of directions to keep for each of the two kinds of movement.
        refresh: The number of epochs after which the estimate is made again, or None to keep it.

    Returns:
        A nuisance that the callback estimates when training starts.
    """
    over_time = Estimated("pairs", source="earlier_set", target="later_set", rank=rank, dim=1, refresh=refresh)
    between_subjects = Estimated(
        "environments", rank=rank, dim=1, refresh=refresh, options={"key": 2, "by_class": True}
    )
    return Sum([over_time, between_subjects])
