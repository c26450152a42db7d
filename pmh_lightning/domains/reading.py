"""What each kind of data gives once its files are read."""

from collections.abc import Mapping
from typing import Any, Literal, Protocol

from torch import Tensor
from torch.utils.data import Dataset

from pmh_lightning.domains.groups import Groups
from pmh_lightning.domains.labels import Labels

Side = Literal["source", "deployment", "source_pairs", "deployment_pairs"]


class Reading(Protocol):
    """Both sides as they were read, before they are split."""

    labels: Labels
    groups: Groups
    #: How many pairs there are, and which samples of the deployment are among them.
    pairs: int
    is_paired: Tensor

    def learn_from(self, training_rows: Tensor, frozen: Mapping[str, Any] | None) -> None:
        """Fits a scale or the like to these samples of the source alone, unless a checkpoint has ``frozen`` one."""

    def dataset(self, side: Side, rows: Tensor, labels: Tensor) -> Dataset[Any]: ...

    def values(self, side: Side) -> Tensor:
        """What the arms without a Trainer see of each sample, of shape ``(samples, inputs)``."""

    def inputs(self) -> dict[str, Any]:
        """The frozen preprocessing, as JSON."""

    def shift(self) -> dict[str, Any]:
        """How the sides' inputs differ, as JSON."""

    def digest(self) -> str:
        """What changes when any sample does."""
