"""How far two results may differ and still be the same."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pmh_lightning._engine.patching import Patch

#: Two samples of a model's rounding differ in size, so a difference may be this many times the one that was measured.
_MARGIN = 4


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
    size = _precise(expected).norm()
    return not size.isfinite() or bool((_precise(expected) - _precise(found)).norm() <= tolerance * size + slack)


def rounding_slack(exact: Tensor, shaken: Tensor) -> float:
    """The slack for a result that was ``exact``, and that became ``shaken`` under ``last_bits_shaken``."""
    if exact.shape != shaken.shape or not exact.is_floating_point():
        return 0.0
    return _MARGIN * float((_precise(exact.detach().to_dense()) - _precise(shaken.detach().to_dense())).norm())


@contextmanager
def last_bits_shaken(model: nn.Module) -> Iterator[None]:
    """Move the output of each layer by its last bit, as another kernel might. Depth can amplify that a thousandfold."""
    with ExitStack() as hooks:
        for module in model.modules():
            if next(module.parameters(recurse=False), None) is not None and next(module.children(), None) is None:
                hooks.enter_context(Patch(module, "forward", _shaken))
        yield


def _shaken(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    if not (isinstance(output, Tensor) and output.is_floating_point() and output.layout == torch.strided):
        return output
    # The same signs at each call, as a checkpoint's recomputation needs.
    signs = torch.randint(-1, 2, output.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(output)
    return output + output.detach() * (torch.finfo(output.dtype).eps * signs)


def _precise(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
