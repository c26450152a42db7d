"""The settings of a process that change torch's results, which a new process would not have."""

from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter

import torch

#: What has an ``fp32_precision`` under ``torch``. Setting one also sets those below it, so these come after it.
_PRECISION_OWNERS = (
    "backends",
    "backends.cudnn",
    "backends.cudnn.conv",
    "backends.cudnn.rnn",
    "backends.cuda.matmul",
    "backends.mkldnn.conv",
    "backends.mkldnn.rnn",
    "backends.mkldnn.matmul",
)
_SWITCHES = (
    "backends.cudnn.enabled",
    "backends.cudnn.benchmark",
    "backends.cudnn.deterministic",
    "backends.cudnn.allow_tf32",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
)


@dataclass(frozen=True)
class Numerics:
    """torch has an old and a new way to set its float32 precision, and refuses to read the old where they disagree.

    The new settings decide what is computed. So the old ones are kept only where they can be read, and are set first.
    """

    threads: int
    dtype: torch.dtype
    matmul_precision: str | None
    is_deterministic: bool
    only_warns: bool
    backends: dict[str, bool | str]

    @staticmethod
    def current() -> "Numerics":
        matmul_precision, backends = None, {}
        with suppress(RuntimeError):
            matmul_precision = torch.get_float32_matmul_precision()
        for name in (*_SWITCHES, *(f"{owner}.fp32_precision" for owner in _PRECISION_OWNERS)):
            with suppress(RuntimeError):
                backends[name] = attrgetter(name)(torch)
        return Numerics(
            torch.get_num_threads(),
            torch.get_default_dtype(),
            matmul_precision,
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
            backends,
        )

    def apply(self) -> None:
        torch.set_num_threads(self.threads)
        torch.set_default_dtype(self.dtype)
        torch.use_deterministic_algorithms(self.is_deterministic, warn_only=self.only_warns)
        if self.matmul_precision is not None:
            torch.set_float32_matmul_precision(self.matmul_precision)
        for name, value in self.backends.items():
            owner, _, setting = name.rpartition(".")
            setattr(attrgetter(owner)(torch), setting, value)
