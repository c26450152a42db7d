"""The rivals that train the study's own model with samples from the deployment, and where each applies."""

from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any

from torch import nn

from pmh_lightning._compat import AnyBatchNorm
from pmh_lightning.callbacks import AdaptiveBatchNorm, JointTraining, SelfTraining
from pmh_lightning.estimate import Estimated
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.nuisance.base import innermost
from pmh_lightning.study.running.identity import describe


@dataclass(frozen=True)
class Setting:
    """What a study has seen of its model and data after one step."""

    nuisance: Nuisance
    module: nn.Module
    data: Any
    #: Whether the model was seen to give one class for each sample.
    is_classifier: bool

    @property
    def deployment(self) -> Any:
        """The samples that the nuisance is estimated from, if it is from two domains, or else the data's own."""
        estimate = self._between_domains
        return estimate.target if estimate else "target_set" if hasattr(self.data, "labelled_set") else None

    @property
    def labelled(self) -> Any:
        """The deployment's labelled samples, if any arm may read them."""
        if isinstance(own := getattr(self.data, "labelled_set", None), Sized):
            return "labelled_set" if len(own) > 1 else None
        estimate = self._between_domains
        return estimate.target if estimate and estimate.options.get("by_class") else None

    @property
    def has_batch_norm(self) -> bool:
        return any(isinstance(m, AnyBatchNorm) and m.running_mean is not None for m in self.module.modules())

    @property
    def _between_domains(self) -> Estimated | None:
        parts = (part for part in innermost(self.nuisance) if isinstance(part, Estimated))
        return next((part for part in parts if part.method in ("domains", "domain_gram", "class_moves")), None)


@dataclass(frozen=True)
class Rival:
    """``rows`` gives the data that ``callback`` takes as ``argument``, or None where the rival does not apply."""

    description: str
    needs: str
    callback: Any
    argument: str
    rows: Callable[[Setting], Any]

    def config_of(self, callback: Any) -> dict[str, Any]:
        arguments = {self.argument: describe(getattr(callback, self.argument)), "encoder": None}
        return {"class_path": f"pmh_lightning.callbacks.{self.callback.__name__}", "init_args": arguments}


RIVALS = {
    "self_training": Rival(
        "training on the model's own guesses for the deployment's samples too",
        "a classifier, and samples from the deployment",
        SelfTraining,
        "target",
        lambda setting: setting.deployment if setting.is_classifier else None,
    ),
    "batch_norm": Rival(
        "plain training, with BatchNorm's statistics taken from the deployment's samples",
        "a model with BatchNorm, and samples from the deployment",
        AdaptiveBatchNorm,
        "target",
        lambda setting: setting.deployment if setting.has_batch_norm else None,
    ),
    "labelled": Rival(
        "training on the deployment's labelled samples too",
        "labelled samples from the deployment to train on",
        JointTraining,
        "labelled",
        lambda setting: setting.labelled,
    ),
}
