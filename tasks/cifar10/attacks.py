"""CIFAR-10 under projected gradient descent. A radius bounds each pixel's change, in steps of 1/255."""

from functools import partial
from typing import Any

import torch
from pmh_tasks.cifar10.data import MEAN, STD, CIFAR10Data
from pmh_tasks.cifar10.model import ResNet18
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset
from torchmetrics import MetricCollection

from pmh_lightning.bases import Shifted
from pmh_lightning.errors import PMHError, require_number
from pmh_lightning.estimate import PGD, Estimated
from pmh_lightning.randomness import generator_for


def pgd(radius: float, steps: int = 7) -> PGD:
    """Make a PGD attack on CIFAR-10's normalised images, whose pixels stay within [0, 1].

    Args:
        radius: The most that a pixel may change, in units of 1/255.
        steps: The number of gradient steps in each attack.

    Returns:
        The attack.
    """
    return PGD(radius / 255, steps, mean=MEAN, std=STD, clamp=(0, 1))


def attack_directions(
    radius: float = 4, steps: int = 7, rank: int = 16, rows: int = 4096, refresh: int | None = 10
) -> Estimated:
    """Make a nuisance from the strongest directions of a PGD attack on the model that is being trained.

    Args:
        radius: The most that the attack may change a pixel, in units of 1/255.
        steps: The number of gradient steps in each attack.
        rank: The number of directions to keep.
        rows: The number of training images that are attacked.
        refresh: The number of epochs after which the estimate is made again, or None to keep it.

    Returns:
        A nuisance that the callback estimates when training starts.
    """
    return Estimated("attacks", rank=rank, rows=rows, refresh=refresh, options={"attack": pgd(radius, steps)})


class AttackedCIFAR10Data(CIFAR10Data):
    """CIFAR-10 with an adversarial attack of each radius as its shifts.

    An attack depends on the model, so a shifted batch only names it: it holds the images, the labels and the radius.

    Args:
        radii: The most that each attack may change a pixel, in units of 1/255.
        **kwargs: The other arguments of ``CIFAR10Data``.
    """

    def __init__(self, radii: tuple[float, ...] = (1, 2, 4), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not radii:
            raise PMHError("`radii`: the list is empty, so nothing would be attacked. Give some, such as [1, 2, 4].")
        for radius in radii:
            require_number("radii", radius, positive=True, at_most=255)
        self._radii = radii

    def shifted(self, dataset: Dataset[Any]) -> dict[str, Dataset[Any]]:
        return {f"pgd_{radius:g}": Shifted(dataset, partial(_with_radius, radius)) for radius in self._radii}


class AttackedResNet18(ResNet18):
    """A ResNet-18 that is scored under a white-box PGD attack wherever a batch names a radius.

    Args:
        attack_steps: The number of gradient steps in each attack.
        **kwargs: The other arguments of ``ResNet18``.
    """

    def __init__(self, attack_steps: int = 20, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_number("attack_steps", attack_steps, positive=True)
        self.attack_steps = attack_steps

    def update_metrics(self, metrics: MetricCollection, batch: Any) -> None:
        """The attack runs inside the step, so that it also sees what a callback puts in front of the network."""
        images, labels, *radius = batch
        if radius:
            images = self.attacked(images, labels, float(radius[0][0]))
        super().update_metrics(metrics, (images, labels))

    @torch.inference_mode(False)
    def attacked(self, images: Tensor, labels: Tensor, radius: float) -> Tensor:
        images, labels = images.clone(), labels.clone()  # autograd refuses tensors that were made in inference mode

        def loss(delta: Tensor) -> Tensor:
            return F.cross_entropy(self(images + delta), labels, reduction="sum")

        return images + pgd(radius, self.attack_steps).delta(loss, images, generator_for(self.device, "attack"))


def _with_radius(radius: float, item: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor, float]:
    return *item, radius
