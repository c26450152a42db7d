import torch


def with_float64(device: torch.device) -> torch.device:
    """The device itself if it is known to compute in double precision, which Apple's does not, and else the CPU."""
    return device if device.type in ("cpu", "cuda") else torch.device("cpu")
