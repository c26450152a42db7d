from collections.abc import Callable, Mapping
from typing import Any

from torch import Generator, Tensor

from pmh_lightning._batches.reading import Rows, require_rereadable
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance.base import Nuisance
from pmh_lightning.nuisance.transform import name_of


class SecondView(Nuisance):
    """A nuisance that is a real second view of each sample: by another instrument, with typos, or paraphrased.

    ``PMHCallback`` runs the encoder on the real second view, which may differ from the first in length, and penalises
    the distance between the two views' features. Give exactly one of the three arguments.

    Args:
        key: The place where each training batch holds the second view, as a name or a position in a tuple. If the
            inputs are several entries of a dict, map each to its second view, as in ``{"input_ids": "typo_ids"}``.
        fn: A function that takes one sample of the training data set, with its label and before it is collated, and
            returns the sample's second view in the same form. It may draw from the global random generators.
        pairs: Unlabelled pairs of views. Pass a DataLoader or a Dataset whose items are ``(first view, second view)``,
            two tensors that hold the same samples in the same order, or the name under which the DataModule holds one
            of those.

    Raises:
        PMHError: If not exactly one argument is given.

    Example:
        >>> def shouted(sample):
        ...     text, label = sample
        ...     return text.upper(), label
        >>> SecondView(fn=shouted)
        SecondView(fn=shouted)
    """

    def __init__(
        self,
        key: str | int | Mapping[str, str] | None = None,
        *,
        fn: Callable[[Any], Any] | None = None,
        pairs: Rows = None,
    ) -> None:
        if sum(given is not None for given in (key, fn, pairs)) != 1:
            raise PMHError("SecondView: give exactly one of `key`, `fn` and `pairs`.")
        if not isinstance(key, str | int | Mapping | None):
            raise PMHError(f"`key`: got a {type(key).__name__}. Give a function as `fn`, and data as `pairs`.")
        if fn is not None and not callable(fn):
            raise PMHError(f"`fn`: got a {type(fn).__name__}, but it must be a function from a sample to a sample.")
        require_rereadable("pairs", pairs)
        self.key, self.fn, self.pairs = key, fn, pairs

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        raise PMHError(
            "SecondView has no δ of its own, since its views come with the training data. Give it as it is to "
            "PMHCallback or to a study. After training, the callback's `estimate` is a nuisance that is fitted to it."
        )

    def __repr__(self) -> str:
        if self.fn is not None:
            return f"SecondView(fn={name_of(self.fn)})"
        if self.key is not None:
            return f"SecondView(key={self.key!r})"
        return f"SecondView(pairs={self.pairs if isinstance(self.pairs, str) else type(self.pairs).__name__!r})"
