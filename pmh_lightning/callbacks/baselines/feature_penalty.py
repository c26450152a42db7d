from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Generator, Tensor

from pmh_lightning._engine import DryRun
from pmh_lightning._probing.features import PooledFeatures
from pmh_lightning.callbacks.baselines.base import Step, TrainingBaseline
from pmh_lightning.errors import PMHError, require_number


class FeaturePenalty(TrainingBaseline):
    """The base class for a baseline of your own that adds a function of the features to the loss.

    Write ``penalty``. It is logged as ``NAME/penalty``, where NAME is your class's name in lower case.

    Args:
        weight: The factor that the penalty is multiplied by before it joins the loss.
        encoder: The dotted name of the submodule or method that makes the features. By default it is the first
            submodule with parameters that ``training_step`` calls.
        layers: The dotted names or globs of the submodules whose outputs are the features. By default, the features are
            what enters the task head.

    Raises:
        PMHError: If ``weight`` is negative or not finite.

    Example:
        >>> class SmallFeatures(FeaturePenalty):
        ...     def penalty(self, features, batch):
        ...         return features[-1].square().mean()
        >>> SmallFeatures(weight=0.1).weight
        0.1
    """

    def __init__(
        self, weight: float = 1.0, *, encoder: str | None = None, layers: str | Sequence[str] | None = None
    ) -> None:
        super().__init__(encoder, layers, None)
        require_number("weight", weight)
        self.weight, self._log_name = weight, type(self).__name__.lower()

    @abstractmethod
    def penalty(self, features: list[Tensor], batch: Any) -> Tensor:
        """Compute the penalty of one training step.

        Args:
            features: One tensor of shape ``(batch, width)`` for each layer, from the step's first call of the encoder.
                Sequences and feature maps have been averaged over their positions.
            batch: The batch that ``training_step`` was given.

        Returns:
            A scalar tensor that has a gradient.
        """

    def _step(self, step: Step, dry_run: DryRun, generator: Generator) -> Any:
        features = PooledFeatures()
        with self._interceptor.intercepting(features, first_call_only=True):
            output = step()

        def penalty(loss: Tensor) -> Tensor:
            self._interceptor.require_found("training_step")
            if not features.layers:
                raise PMHError(
                    "`encoder`: a training step gave a loss without calling the encoder. Pass the submodule that it "
                    "calls."
                )
            return self.penalty(features.layers, dry_run.batch)

        return self._penalised(output, penalty, self.weight)
