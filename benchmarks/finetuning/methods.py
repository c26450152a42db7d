"""The arms of a study, and the peers from skada, as ways to train one network."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback
from skada import deep
from skada.deep.modules import DomainClassifier
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.finetuning.networks import Network, Recipe
from pmh_lightning.callbacks import AdaptiveBatchNorm, PMHCallback, SelfTraining

#: From the deployment's sample to an arm's callbacks.
ARMS: dict[str, Callable[[Tensor], list[Callback]]] = {
    "erm": lambda sample: [],
    "matched": lambda sample: [PMHCallback(unlabelled=sample)],
    "augment": lambda sample: [PMHCallback(unlabelled=sample, arm="augment")],
    "batch_norm": lambda sample: [AdaptiveBatchNorm(sample)],
    "self_training": lambda sample: [SelfTraining(sample)],
}
#: MCC has its authors' temperature, where skada's default is 1.
PEERS: dict[str, Callable[[], nn.Module]] = {
    "mcc": lambda: deep.MCCLoss(T=2.5),
    "dann": deep.DANNLoss,
    "deep_coral": deep.DeepCoralLoss,
    "deep_jdot": deep.DeepJDOTLoss,
    "dan": deep.DANLoss,
}


class Peer(Network):
    """Trains as skada does: both domains in one batch, and its loss at a weight of 1."""

    def __init__(self, recipe: Recipe, classes: int, name: str, sample: Tensor) -> None:
        super().__init__(recipe, classes)
        self.alignment, self._sample, self.critic = PEERS[name](), sample, None
        if name == "dann":
            self.critic = DomainClassifier(recipe.features)
            self.critic.classifier[-1] = nn.Sigmoid()  # skada 0.6 has a softmax of one number, which is always 1

    def training_step(self, batch: Any) -> Tensor:
        x, y = batch
        features = self.backbone(torch.cat([x, self._sample[torch.randint(len(self._sample), (len(x),))].to(x.device)]))
        found = {"features": features, "y_pred": self.head(features)}
        if self.critic is not None:
            found["domain_pred"] = self.critic(features)
        by_domain = {
            f"{name}_{domain}": half
            for name, both in found.items()
            for domain, half in zip("st", both.chunk(2), strict=True)
        }
        return F.cross_entropy(by_domain["y_pred_s"], y) + self.alignment(y_s=y, **by_domain)
