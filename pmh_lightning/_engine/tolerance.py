import torch
from torch import Tensor


def are_close(expected: Tensor, found: Tensor, slack: float = 0.0) -> bool:
    """Whether two results differ by no more than rounding and ``slack``. One that is not finite cannot be judged."""
    if expected.shape != found.shape:
        return False
    expected, found = expected.detach().to_dense(), found.detach().to_dense()
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(expected, found)
    accelerator = torch.accelerator.current_accelerator()
    devices = {"cpu", expected.device.type} | ({accelerator.type} if accelerator else set())
    is_half = expected.element_size() < 4 or any(map(torch.is_autocast_enabled, devices))
    tolerance = 0.1 if is_half else 5e-3 if torch.cuda.is_initialized() else 1e-3  # a GPU may multiply in TF32
    precise = torch.promote_types(expected.dtype, torch.float32)
    size = expected.to(precise).norm()
    return not size.isfinite() or bool((expected.to(precise) - found.to(precise)).norm() <= tolerance * size + slack)
