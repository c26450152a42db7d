"""The kinds of step that are compared. One module and one Trainer take them in turn."""

import importlib.util
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.nn import functional as F

from benchmarks.workloads import Workload
from pmh_lightning import PMHCallback
from pmh_lightning.nuisance import Isotropic

SIGMA = 0.1
CALLBACKS: dict[str, dict[str, Any]] = {
    "default": {},
    "rows": {"unit": "rows"},
    "batches": {"unit": "batches"},
    "no nuisance": {"nuisance": None},
    "erm": {"arm": "erm"},
    "warm-up": {"warmup": 10**6},
    "paired": {"scheme": "paired", "fraction": 1, "ramp": 0},
}
HAS_PEER = importlib.util.find_spec("pmh") is not None
VARIANTS = [
    "plain",
    *CALLBACKS,
    "batches by hand",
    "paired by hand",
    "authors",
    *(["matching-pmh"] if HAS_PEER else []),
]


class Steps(LightningModule):
    """Takes the step that ``variant`` names. For those of the callback, that is the plain one."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.workload, self.variant, self._mixed_steps = workload, "plain", 0
        if HAS_PEER:
            pmh = importlib.import_module("pmh")
            config = pmh.PMHConfig(warn_underpowered_pmh=False)
            self.peer = pmh.PMHLoss(SIGMA**2 * torch.eye(workload.head.in_features), config)
            self.peer.set_epoch(100)  # past its warm-up, in which it computes nothing

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        by_hand = {
            "batches by hand": self._mixed,
            "paired by hand": self._paired,
            "authors": self._authors,
            "matching-pmh": self._peer,
        }
        if self.variant in by_hand:
            return by_hand[self.variant](batch)
        return F.cross_entropy(self.workload(batch), batch["y"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # The cheapest optimiser in common use, so that its time does not flatter the ratios.
        return torch.optim.SGD(self.parameters(), lr=1e-6, momentum=0.9)

    def _mixed(self, batch: dict[str, Tensor]) -> Tensor:
        """The least that whole batches need: it shares nothing between its passes, checks nothing and logs nothing."""
        self._mixed_steps += 1
        if self._mixed_steps % 4 != 1:
            return F.cross_entropy(self.workload(batch), batch["y"])
        noisy = self.workload.features(batch, SIGMA)
        with torch.no_grad():
            clean = self.workload.features(batch)
        return self._loss(noisy, batch) + 4 * _penalty(clean, noisy)

    def _paired(self, batch: dict[str, Tensor]) -> Tensor:
        """The shortest way to write it. It spends nothing on sharing dropout masks or BatchNorm statistics."""
        clean = self.workload.features(batch)
        return self._loss(clean, batch) + _penalty(clean, self.workload.features(batch, SIGMA))

    def _authors(self, batch: dict[str, Tensor]) -> Tensor:
        clean, noisy = self.workload.features(batch), self.workload.features(batch, SIGMA)
        with torch.no_grad():
            target = self.workload.features(batch)
        return 0.8 * self._loss(clean, batch) + 0.2 * self._loss(noisy, batch) + 0.5 * _penalty(target, noisy)

    def _peer(self, batch: dict[str, Tensor]) -> Tensor:
        features = self.workload.features(batch)
        return self.peer.capped_total(self._loss(features, batch), features)[0]

    def _loss(self, features: Tensor, batch: dict[str, Tensor]) -> Tensor:
        return F.cross_entropy(self.workload.head(features), batch["y"])


def _penalty(clean: Tensor, noisy: Tensor) -> Tensor:
    return (F.normalize(noisy) - F.normalize(clean)).square().sum(dim=1).mean()


class InTurn(PMHCallback):
    """The callback, which sees only the batches of its own variant."""

    def __init__(self, variant: str) -> None:
        arguments: dict[str, Any] = {"nuisance": Isotropic(SIGMA)} | CALLBACKS[variant]
        super().__init__(**arguments)
        self._variant = variant

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if pl_module.variant == self._variant:
            super().on_train_batch_start(trainer, pl_module, *args)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if pl_module.variant == self._variant:
            super().on_train_batch_end(trainer, pl_module, *args)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The warm-up variant never perturbs, which needs no warning here."""
