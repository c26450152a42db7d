"""The size and the shape of an encoder's Jacobian J, row by row. The encoder must treat its rows apart, as in eval."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional as F

from pmh_lightning._core.forward_mode import forward_mode, with_tangent
from pmh_lightning._core.randomness import generator_for
from pmh_lightning.errors import PMHError, require_number
from pmh_lightning.penalty import as_rows

EncoderFunction = Callable[[Tensor], Tensor]


def jacobian_norm(encoder: EncoderFunction, x: Tensor, probes: int = 16) -> Tensor:
    """The root of the mean over rows of ‖J‖²_F: exact for up to ``probes`` features, and estimated for more.

    >>> jacobian_norm(lambda x: x * torch.tensor([3.0, 4.0]), torch.ones(5, 2))
    tensor(5.)
    """
    total, rows = _norm_update(encoder, x, probes)[0]
    return (total / rows).sqrt()


def jacobian_anisotropy(encoder: EncoderFunction, x: Tensor, probes: int = 16, iterations: int = 10) -> Tensor:
    """Σ‖J‖₂² / Σ‖J‖²_F: the share of the sensitivity that lies along each row's worst direction. 1 is rank one.

    >>> jacobian_anisotropy(lambda x: x * torch.tensor([3.0, 4.0]), torch.ones(5, 2))
    tensor(0.6400)
    """
    worst, total = _anisotropy_update(encoder, x, probes, iterations)[0]
    return worst / total


def _norm_update(encoder: EncoderFunction, x: Tensor, probes: int) -> Tensor:
    """``(1, 2)``: Σ‖J‖²_F and the number of rows."""
    with _Linearised(encoder, x).ready() as jacobian:
        total = sum(rows.square().sum() for rows in jacobian.sketch(probes))
    return torch.stack([torch.as_tensor(total), x.new_full((), len(x), dtype=jacobian.features.dtype)])[None]


def _anisotropy_update(encoder: EncoderFunction, x: Tensor, probes: int, iterations: int) -> Tensor:
    """``(1, 2)``: Σ‖J‖₂² and Σ‖J‖²_F."""
    with _Linearised(encoder, x).ready() as jacobian:
        sketch = torch.stack(list(jacobian.sketch(probes)), dim=1)
        with torch.autocast(x.device.type, enabled=False):
            values, vectors = torch.linalg.eigh((sketch @ sketch.mT).nan_to_num())
            worst, direction = values[:, -1], (vectors[:, None, :, -1] @ sketch)[:, 0]
        if jacobian.features.shape[1] > probes:  # power iteration, from the sketch's worst direction
            for _ in range(iterations):
                direction = jacobian.pulled_back(F.normalize(jacobian.pushed_forward(F.normalize(direction))))
                worst = direction.square().sum(dim=1)
    return torch.stack([worst.sum(), sketch.square().sum()])[None]


class _Linearised:
    def __init__(self, encoder: EncoderFunction, x: Tensor) -> None:
        if not isinstance(x, Tensor) or not x.is_floating_point() or x.ndim < 2:
            raise PMHError("x: a Jacobian needs floating-point inputs (rows, ...). For text, give the embeddings.")
        self._encoder, self._x = encoder, x

    @contextmanager
    def ready(self) -> Iterator["_Linearised"]:
        """Lightning evaluates in inference mode, which has no derivatives."""
        with torch.inference_mode(False), torch.enable_grad():
            self._x = self._x.detach().clone().requires_grad_()
            self.features = as_rows(self._encoder(self._x.clone()))
            if not self.features.requires_grad or len(self.features) != len(self._x):
                raise PMHError("encoder: it must give one row of features for each input, with a gradient to it.")
            yield self

    def pulled_back(self, covectors: Tensor) -> Tensor:
        """vᵀJ for each row's v."""
        return as_rows(torch.autograd.grad(self.features, self._x, covectors, retain_graph=True)[0])

    def pushed_forward(self, vectors: Tensor) -> Tensor:
        """Ju for each row's u."""
        with torch.no_grad(), forward_mode():
            moved = self._encoder(with_tangent(self._x.detach(), vectors.view(self._x.shape)))
            return as_rows(forward_ad.unpack_dual(moved).tangent)

    def sketch(self, probes: int) -> Iterator[Tensor]:
        """Rows of SJ, where E[SᵀS] = I: J itself if it is short, and else with random signs for S."""
        require_number("probes", probes, positive=True)
        features = self.features
        if features.shape[1] <= probes:
            for unit in torch.eye(features.shape[1], dtype=features.dtype, device=features.device):
                yield self.pulled_back(unit.expand_as(features))
            return
        # Seeded by the row itself, so that the value does not depend on how rows are dealt into batches and ranks.
        rows = self._x.detach().flatten(1).float().cpu().numpy()
        generators = [generator_for("cpu", row.tobytes().hex()) for row in rows]
        for _ in range(probes):
            signs = torch.stack([torch.randint(2, features.shape[1:], generator=g) for g in generators]) * 2 - 1
            yield self.pulled_back(signs.to(features)) / probes**0.5
