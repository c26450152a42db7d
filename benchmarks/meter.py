"""Time and peak memory of a stretch of work, on a CPU or a GPU."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pmh_lightning._compat import DispatchMode


@contextmanager
def timed(device: torch.device, record: Callable[[float], None]) -> Iterator[None]:
    """Records seconds."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    yield
    synchronize()
    record(time.perf_counter() - start)


@contextmanager
def peak_growth(device: torch.device, record: Callable[[int], None]) -> Iterator[None]:
    """Records the most bytes of tensors that were held at once, above those held at the start."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield
        record(torch.cuda.max_memory_allocated(device) - before)
        return
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        yield
    assert profile.kineto_results is not None
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    record(max(itertools.accumulate(size for _, size in changes)))


class _Counter(DispatchMode):
    count = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return operation(*args, **kwargs or {})


@contextmanager
def counted(record: Callable[[int], None]) -> Iterator[None]:
    """Records how many operations torch dispatches, views and allocations included."""
    with _Counter() as counter:
        yield
    record(counter.count)
