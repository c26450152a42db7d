"""The memory that an estimate from 10,000 pairs of 3×224×224 images needs. Run: python -m benchmarks.estimation"""

import resource
import time
from collections.abc import Iterator

import torch

from pmh_lightning import estimate
from pmh_lightning.nuisance import Subspace

_SHAPE = (3, 224, 224)
_PAIRS, _BATCH, _RANK = 10_000, 50, 8


def batches(nuisance: Subspace | None) -> Iterator[torch.Tensor]:
    images, noise = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1)
    for _ in range(_PAIRS // _BATCH):
        x = torch.rand(_BATCH, *_SHAPE, generator=images)
        yield (
            x
            if nuisance is None
            else x + nuisance.sample(x, noise) + torch.rand(x.shape, generator=noise).sub_(0.5).mul_(0.05)
        )


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    basis = torch.linalg.qr(torch.randn(torch.Size(_SHAPE).numel(), _RANK)).Q.T
    before, start = peak_bytes(), time.perf_counter()
    found = estimate.from_pairs(batches(None), batches(Subspace(basis, torch.linspace(8, 4, _RANK))))
    seconds, peak = time.perf_counter() - start, peak_bytes()
    cosine = torch.linalg.svdvals(found.basis.flatten(1) @ basis.T).min()
    print(f"rank {len(found.basis)} of {_RANK} planted, smallest cosine {cosine:.4f}, in {seconds:.0f} s")
    print(f"the process peaked at {peak / 1e9:.2f} GB, of which {before / 1e9:.2f} GB was held before estimating")
    print(f"that is {peak / (_PAIRS * basis[0].nbytes):.2f} of the differences' own size")


if __name__ == "__main__":
    main()
