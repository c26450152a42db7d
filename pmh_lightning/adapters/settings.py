from dataclasses import dataclass
from typing import Literal, get_args

from pmh_lightning.errors import require_count, require_number

Method = Literal["linear", "markov_wasserstein", "wasserstein_correlation", "simclr", "hsic"]
METHODS: tuple[str, ...] = get_args(Method)


@dataclass(frozen=True)
class Settings:
    """The settings that an adapter is fitted with.

    Args:
        hidden: The number of units in the hidden layer. The ``linear`` method has none.
        width: The number of features that come out. By default it is as many as go in, and ``linear`` and
            ``markov_wasserstein`` cannot change it.
        epochs: The number of passes over the features.
        batch_size: The number of samples in a training step, in each process. Each comes with all its augmentations.
        learning_rate: The learning rate of AdamW at the peak of its schedule.
        weight_decay: The weight decay of AdamW, which acts on the hidden layer alone.
        projections: The number of random directions in each training step of ``wasserstein_correlation``.
        temperature: The temperature of the contrastive loss of ``simclr``.
        weight: The weight of the drift against the error on clean features, for the ``linear`` method.
        rank: The number of directions of the drift that the ``linear`` method penalises. By default it penalises all.

    Raises:
        PMHError: If an argument is out of range.

    Example:
        >>> Settings(epochs=10).batch_size
        128
    """

    hidden: int = 512
    width: int | None = None
    epochs: int = 30
    batch_size: int = 128
    learning_rate: float = 3e-3
    weight_decay: float = 0.1
    projections: int = 128
    temperature: float = 0.2
    weight: float = 1.0
    rank: int | None = None

    def __post_init__(self) -> None:
        for name in ("hidden", "epochs", "projections"):
            require_count(name, getattr(self, name))
        for name in ("width", "rank"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        require_count("batch_size", self.batch_size, least=2)
        for name in ("learning_rate", "temperature", "weight"):
            require_number(name, getattr(self, name), positive=True)
        require_number("weight_decay", self.weight_decay)
