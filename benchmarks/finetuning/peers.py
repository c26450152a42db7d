"""skada's deep methods, trained as skada does: both domains in one batch, and its loss at a weight of 1."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from skada import deep
from skada.deep.modules import DomainClassifier
from skada.deep.utils import SphericalKMeans
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.finetuning.data import Case
from benchmarks.finetuning.networks import Network, Recipe

_CLUSTERINGS, _MOST_CLUSTERED = 4, 256


class Peer(Network):
    def __init__(self, loss: Callable[[], nn.Module], recipe: Recipe, case: Case) -> None:
        super().__init__(recipe, case.classes)
        self.alignment: Any = loss()
        self._sample, self._steps = case.sample[0], recipe.steps

    def training_step(self, batch: Any) -> Tensor:
        x, y = batch
        rows = torch.randint(len(self._sample), (len(x),))
        features = self.backbone(torch.cat([x, self._sample[rows].to(x.device)]))
        by_domain = {
            f"{name}_{domain}": half
            for name, both in self._outputs(features).items()
            for domain, half in zip("st", both.chunk(2), strict=True)
        }
        return F.cross_entropy(by_domain["y_pred_s"], y) + self._aligned(y_s=y, sample_idx_t=rows, **by_domain)

    def _outputs(self, features: Tensor) -> dict[str, Tensor]:
        return {"features": features, "y_pred": self.head(features)}

    def _aligned(self, **found: Tensor) -> Tensor:
        return self.alignment(**found)


class Adversarial(Peer):
    """The critic's reversed gradient rises on Ganin et al.'s ramp. Without it, DANN is far below plain training."""

    _most_reversal = 1.0

    def __init__(self, loss: Callable[[], nn.Module], recipe: Recipe, case: Case) -> None:
        super().__init__(loss, recipe, case)
        inputs, outputs = self._critics_sizes(recipe.features, case.classes)
        self.critic = DomainClassifier(inputs, outputs)
        # skada 0.6 ends in a softmax. That of one number is always 1, and MDD's loss takes logits.
        self.critic.classifier[-1] = nn.Sigmoid() if outputs == 1 else nn.Identity()

    def _critics_sizes(self, features: int, classes: int) -> tuple[int, int]:
        return features, 1

    def _seen_by_critic(self, features: Tensor, logits: Tensor) -> Tensor:
        return features

    def _outputs(self, features: Tensor) -> dict[str, Tensor]:
        found = super()._outputs(features)
        self.critic.alpha = self._most_reversal * math.tanh(5 * self.global_step / self._steps)
        return found | {"domain_pred": self.critic(self._seen_by_critic(features, found["y_pred"]))}


class Conditional(Adversarial):
    """CDAN's critic sees each feature times each class's probability, as its authors have it."""

    def _critics_sizes(self, features: int, classes: int) -> tuple[int, int]:
        return features * classes, 1

    def _seen_by_critic(self, features: Tensor, logits: Tensor) -> Tensor:
        return (logits.detach().softmax(dim=1)[:, :, None] * features[:, None]).flatten(1)


class MarginDisparity(Adversarial):
    """MDD's critic is a second classifier, whose loss has no bound. So its authors reverse a tenth of the gradient."""

    _most_reversal = 0.1

    def _critics_sizes(self, features: int, classes: int) -> tuple[int, int]:
        return features, classes


class SpectralAlignment(Adversarial):
    """SPA remembers the features and the sharpened answers of the deployment's samples, for their neighbours' sake."""

    def __init__(self, recipe: Recipe, case: Case) -> None:
        super().__init__(partial(deep.SPALoss, max_epochs=recipe.steps), recipe, case)
        self.register_buffer("_features", F.normalize(torch.rand(len(self._sample), recipe.features)))
        self.register_buffer("_answers", torch.full((len(self._sample), case.classes), 1 / case.classes))

    def _aligned(self, **found: Tensor) -> Tensor:
        spa, rows = self.alignment, found["sample_idx_t"]
        spa.n_epochs, spa.memory_features, spa.memory_outputs = self.global_step, self._features, self._answers
        loss = spa(**found)
        sharpened = F.normalize(found["y_pred_t"].detach().softmax(dim=1).square(), p=1, dim=0)
        for memory, new in (
            (spa.memory_features, F.normalize(found["features_t"].detach())),
            (spa.memory_outputs, sharpened),
        ):
            memory[rows] = memory[rows].lerp(new, 0.5)
        return loss


class Contrastive(Peer):
    """CAN clusters the deployment's samples anew now and then, starting from the centres of the source's classes."""

    def __init__(self, recipe: Recipe, case: Case) -> None:
        super().__init__(deep.CANLoss, recipe, case)
        self._source, self._classes = case.source, case.classes

    @torch.no_grad()
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self.global_step % math.ceil(self._steps / _CLUSTERINGS):
            return
        (x, y), deployment = self._source, self._sample
        rows, others = (torch.randperm(len(part))[:_MOST_CLUSTERED] for part in (x, deployment))
        self.eval()
        source, deployment = (self.backbone(part.to(self.device)) for part in (x[rows], deployment[others]))
        self.train()
        centres = F.one_hot(y[rows], self._classes).to(source).T @ F.normalize(source)
        clusters = SphericalKMeans(self._classes, initial_centroids=centres, device=self.device)
        self.alignment.target_kmeans = clusters.fit(deployment)


#: MCC has its authors' temperature, where skada's default is 1.
PEERS: dict[str, Callable[[Recipe, Case], Peer]] = {
    "mcc": partial(Peer, partial(deep.MCCLoss, T=2.5)),
    "deep_coral": partial(Peer, deep.DeepCoralLoss),
    "dan": partial(Peer, deep.DANLoss),
    "deep_jdot": partial(Peer, deep.DeepJDOTLoss),
    "dann": partial(Adversarial, deep.DANNLoss),
    "cdan": partial(Conditional, deep.CDANLoss),
    "mdd": partial(MarginDisparity, deep.MDDLoss),
    "spa": SpectralAlignment,
    "can": Contrastive,
}
