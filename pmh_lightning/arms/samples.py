"""The samples that the arms without a Trainer learn from, and those that they are scored on."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

Labelled = tuple[Tensor, Tensor]


@dataclass(frozen=True, eq=False)
class Samples:
    """What an arm may learn from, as tensors of shape ``(samples, inputs)`` and their labels.

    Attributes:
        source: The source's training samples.
        labelled: The samples of the deployment that have labels. There may be none.
        unlabelled: Its other samples.
        classes: How many there are, or None if the label is a quantity.
        pairs: The same samples as the source and as the deployment measure them, if there are any.
    """

    source: Labelled
    labelled: Labelled
    unlabelled: Tensor
    classes: int | None
    pairs: tuple[Tensor, Tensor] | None = None

    @property
    def deployment(self) -> Tensor:
        return torch.cat([self.labelled[0], self.unlabelled])

    def at_most(self, rows: int) -> "Samples":
        """With no more than so many samples of each kind, drawn at random."""

        def some(x: Tensor) -> Tensor:
            return x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:rows].sort().values]

        source, labelled = ((some(x), some(y)) for x, y in (self.source, self.labelled))
        return replace(self, source=source, labelled=labelled, unlabelled=some(self.unlabelled))


@dataclass(frozen=True)
class Splits:
    """All the samples of a source and a deployment.

    Attributes:
        training: What a model may learn from.
        val: The validation samples of the source, as ``"clean"``, and any of the deployment, as ``"shifted"``.
        test: The test samples, under the same names.
        predicted: Every sample of the deployment, in order.
    """

    training: Samples
    val: dict[str, Labelled]
    test: dict[str, Labelled]
    predicted: Tensor
