"""The augmentation that one would try first on images."""

from typing import Any

from torch import Generator, Tensor

from pmh_lightning._engine import DryRun, Observations, Plan
from pmh_lightning._probing.perturbation import perturbing, require_targets_kept
from pmh_lightning.callbacks.baselines.base import Step, TrainingBaseline
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import Transform
from pmh_lightning.nuisance.frames import are_pixels


class TrivialAugment(TrainingBaseline):
    """A callback for TrivialAugment (Müller and Hutter, 2021), which gives each training image one random change.

    It applies torchvision's ``TrivialAugmentWide`` to the encoder's input, so it needs the ``vision`` extra.

    Args:
        encoder: The dotted name of the submodule or method that makes the features. By default it is the first
            submodule with parameters that ``training_step`` calls.

    Raises:
        PMHError: Once training starts, if the encoder takes no grey or colour images with pixels from 0 to 1, or if the
            targets are masks, boxes or keypoints.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> trainer = Trainer(callbacks=[TrivialAugment()])
    """

    _log_name = "trivial_augment"

    def __init__(self, *, encoder: str | None = None) -> None:
        super().__init__(encoder, None, None)

    def _approve(self, plan: Plan, observations: Observations) -> None:
        from torchvision.transforms import v2  # only a model of images needs it

        x = observations.at_sites[None]
        if x.ndim != 4 or x.shape[1] not in (1, 3) or not are_pixels(x):
            raise PMHError(
                f"TrivialAugment needs images with 1 or 3 channels and pixels from 0 to 1, but {plan.sites[None]} has "
                f"the shape {tuple(x.shape)} and runs from {x.min():.3g} to {x.max():.3g}. Put torchvision's "
                "`TrivialAugmentWide` into your data set instead."
            )
        # One image at a time is many tiny operations, which suit the CPU.
        self._augmentation = Transform(v2.Compose([Tensor.cpu, v2.TrivialAugmentWide()]), per_row=True)
        require_targets_kept(self._augmentation, plan)
        super()._approve(plan, observations)

    def _step(self, step: Step, dry_run: DryRun, generator: Generator) -> Any:
        dry_run.discover()
        with self._interceptor.editing(perturbing(self._augmentation, generator)):
            return step()
