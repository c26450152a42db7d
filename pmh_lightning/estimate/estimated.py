import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args

from torch import Generator, Tensor

from pmh_lightning._batches.reading import Rows
from pmh_lightning.errors import PMHError, choices_hint, require_choice, require_number
from pmh_lightning.estimate.allocation import Allocation
from pmh_lightning.estimate.attack import from_attacks
from pmh_lightning.estimate.domains import from_class_moves, from_domain_gram, from_domains, from_environments
from pmh_lightning.estimate.noise import from_noise
from pmh_lightning.estimate.pairs import from_augmentation, from_pairs, from_rewrites, from_sequences
from pmh_lightning.estimate.scatter import from_class_scatter, from_coordinates, from_tokens
from pmh_lightning.estimate.sketch import require_rank
from pmh_lightning.estimate.spectrum import cut_at_widest_gap
from pmh_lightning.nuisance import Nuisance

Method = Literal[
    "pairs",
    "domains",
    "noise",
    "augmentation",
    "domain_gram",
    "coordinates",
    "tokens",
    "sequences",
    "rewrites",
    "attacks",
    "class_scatter",
    "environments",
    "class_moves",
]

_WITH_TARGET = (from_pairs, from_domains, from_noise, from_domain_gram, from_rewrites, from_class_moves)
_WITHOUT_TARGET = (from_augmentation, from_coordinates, from_tokens, from_sequences, from_attacks, from_class_scatter)
_ESTIMATORS: dict[str, Callable[..., Nuisance]] = {
    function.__name__.removeprefix("from_"): function
    for function in (*_WITH_TARGET, *_WITHOUT_TARGET, from_environments)
}
_SUPPLIED_BY_THE_CALLBACK = ("rank", "features", "model", "loss")


class Estimated(Nuisance):
    """A nuisance that the callback estimates when ``fit`` starts, at the place where it adds δ.

    Args:
        method: The estimator, without its ``from_``.
        source: Its first data: ``"train"``, the name of a method or attribute of the DataModule or module that gives
            data, a file, or the data itself. Batches take the same way to the encoder as training batches do.
        target: Its second data, likewise. A list, for ``"rewrites"`` and for ``"environments"`` without a key.
        rank: As in ``from_pairs``.
        allocation: As in ``allocate``. For ``"cube_root"``, a predictor is fitted to the training rows.
        dim: Average each row over its positions, keeping this dimension: -1 for tokens, 1 for channels. The estimate
            then shifts all positions of a row alike.
        rows: How many training rows are drawn, unless they are paired.
        refresh: Estimate again every so many epochs, as a hidden layer or an attack needs. So does ``"class_moves"``,
            for which the model guesses the classes of the ``target`` rows that have none, or a negative one.
        options: The estimator's other arguments, such as ``{"by_class": True}``. The ``classes`` of
            ``"tokens"`` may be given by name, as ``source`` may.
    """

    #: Set by ``with_ranks_at_gaps``.
    _cuts_at_gap = False
    #: Set by a study, whose arms would otherwise each make the same estimate again.
    _made: dict[Any, Nuisance] | None = None

    def __init__(
        self,
        method: Method,
        *,
        source: Rows = "train",
        target: Rows = None,
        rank: int | None = None,
        allocation: Allocation = "proportional",
        dim: int | None = None,
        rows: int = 4096,
        refresh: int | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        require_choice("method", method, get_args(Method))
        require_choice("allocation", allocation, get_args(Allocation))
        require_number("rows", rows, positive=True)
        if refresh is not None and (not isinstance(refresh, int) or refresh < 1):
            raise PMHError(f"refresh: got {refresh!r}, but it must be a whole number of epochs, 1 or more, or None.")
        require_rank(rank)
        self.method, self.source, self.target, self.rank, self.allocation = method, source, target, rank, allocation
        self.dim, self.rows, self.refresh, self.options = dim, int(rows), refresh, dict(options or {})
        self._check_arguments()
        #: Set by ``resized``.
        self._sigma, self._takes_lower_rank = 1.0, False

    @property
    def _estimator(self) -> Callable[..., Nuisance]:
        estimator = _ESTIMATORS[self.method]
        return (lambda *a, **k: cut_at_widest_gap(estimator(*a, **k))) if self._cuts_at_gap else estimator

    @property
    def _is_paired(self) -> bool:
        return self.method in ("pairs", "rewrites", "noise") and self.options.get("paired", True)

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        raise PMHError(
            "Estimated has no δ until a training callback has made the estimate. Give it to PMHCallback as it is, "
            f"or call estimate.from_{self.method} yourself."
        )

    def _check_arguments(self) -> None:
        method = f"method={self.method!r}"
        needs_target = self._estimator in _WITH_TARGET or (self.method == "environments" and "key" not in self.options)
        if needs_target != (self.target is not None):
            raise PMHError(f"target: {method} needs one." if needs_target else f"target: {method} takes none.")
        leading = 2 if self._estimator in _WITH_TARGET else 1
        parameters = list(inspect.signature(self._estimator).parameters.values())[leading:]
        valid = {p.name: p for p in parameters if p.name not in _SUPPLIED_BY_THE_CALLBACK}
        for name in self.options.keys() - valid.keys():
            raise PMHError(f"options: {method} takes no {name!r}. {choices_hint(name, valid)}")
        for name in [name for name, p in valid.items() if p.default is p.empty and name not in self.options]:
            raise PMHError(f"options: {method} needs {name!r}. Give options={{{name!r}: ...}}.")
        if self.method == "noise" and (self.rank is not None or self.allocation != "proportional"):
            raise PMHError(f"{method} gives isotropic noise, which has no rank or allocation. Leave them out.")
        if self.method in ("sequences", "tokens") and self.dim is not None:
            raise PMHError(f"dim: {method} gives a nuisance for each position already. Leave dim out.")

    def __repr__(self) -> str:
        def plain(value: Any) -> Any:
            if isinstance(value, list | dict):
                return list(map(plain, value)) if isinstance(value, list) else {k: plain(v) for k, v in value.items()}
            # Data is too long to show, and an address would differ from process to process.
            has_words = " at 0x" not in repr(value) and not hasattr(value, "shape") and not isinstance(value, tuple)
            return value if has_words else type(value).__name__

        defaults = Estimated.__init__.__kwdefaults__ or {}
        given = {name: value for name, default in defaults.items() if (value := plain(getattr(self, name))) != default}
        times = "" if self._sigma == 1 else f"{self._sigma:g} × "
        return (
            times + f"Estimated({', '.join([repr(self.method), *(f'{k}={v!r}' for k, v in given.items() if v != {})])})"
        )
