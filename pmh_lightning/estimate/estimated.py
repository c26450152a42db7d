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

    It has no δ of its own, so its ``sample`` raises an error. Read the result from the callback's ``estimate``.

    Args:
        method: The name of the estimator in ``pmh_lightning.estimate``, without its ``from_``.
        source: The estimator's first data. Pass ``"train"`` for the training data, the name of a method or attribute of
            the DataModule or module that gives data, a file, or the data itself. Its batches take the same way to the
            encoder as training batches do.
        target: The estimator's second data, in any of the forms that ``source`` takes. It is a list for ``"rewrites"``,
            and for ``"environments"`` without a key.
        rank: The number of directions to keep. By default the estimator chooses it.
        allocation: The way the energy is shared among the directions. ``"proportional"`` keeps the estimated variances,
            and ``"uniform"`` makes them equal. ``"cube_root"`` favours the directions that a linear predictor of the
            training labels relies on.
        dim: The dimension to keep while each sample is averaged over its positions: -1 for tokens, or 1 for channels.
            The estimate then shifts all positions of a sample alike. By default nothing is averaged.
        rows: The number of training samples that are drawn, unless they are paired.
        refresh: The number of epochs after which the estimate is made again. Set it if the estimate depends on the
            model: at a hidden layer, for an attack, or for ``"class_moves"``, where the model guesses the classes of
            the ``target`` samples that have none or a negative one.
        options: The estimator's other arguments, such as ``{"by_class": True}``. The ``classes`` of ``"tokens"`` may be
            the name of a method or attribute that gives them.

    Raises:
        PMHError: If ``method`` is unknown, or if ``target``, ``options`` or another argument does not suit it.

    Example:
        >>> Estimated("domains", target="deployment_dataloader", rank=8)
        Estimated('domains', target='deployment_dataloader', rank=8)
    """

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
            raise PMHError(f"`refresh`: got {refresh!r}, but it must be a whole number of epochs, 1 or more, or None.")
        require_rank(rank)
        self.method, self.source, self.target, self.rank, self.allocation = method, source, target, rank, allocation
        self.dim, self.rows, self.refresh, self.options = dim, int(rows), refresh, dict(options or {})
        self._check_arguments()
        #: Set by ``resized``.
        self._sigma, self._takes_lower_rank = 1.0, False

    @property
    def _estimator(self) -> Callable[..., Nuisance]:
        return _ESTIMATORS[self.method]

    @property
    def _is_paired(self) -> bool:
        return self.method in ("pairs", "rewrites", "noise") and self.options.get("paired", True)

    def sample(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        raise PMHError(
            "Estimated has no δ until a training callback has made the estimate. Give it to PMHCallback as it is, or "
            f"call `estimate.from_{self.method}` yourself."
        )

    def _check_arguments(self) -> None:
        method = f"`method={self.method!r}`"
        needs_target = self._estimator in _WITH_TARGET or (self.method == "environments" and "key" not in self.options)
        if needs_target != (self.target is not None):
            raise PMHError(
                f"`target`: {method} needs one. Pass the second set of samples as `target`."
                if needs_target
                else f"`target`: {method} takes none. Leave `target` out."
            )
        leading = 2 if self._estimator in _WITH_TARGET else 1
        parameters = list(inspect.signature(self._estimator).parameters.values())[leading:]
        valid = {p.name: p for p in parameters if p.name not in _SUPPLIED_BY_THE_CALLBACK}
        for name in self.options.keys() - valid.keys():
            raise PMHError(f"`options`: {method} takes no {name!r}. {choices_hint(name, valid)}")
        for name in [name for name, p in valid.items() if p.default is p.empty and name not in self.options]:
            raise PMHError(f"`options`: {method} needs {name!r}. Give `options={{{name!r}: ...}}`.")
        if self.method == "noise" and (self.rank is not None or self.allocation != "proportional"):
            raise PMHError(f"{method} gives isotropic noise, which has no `rank` or `allocation`. Leave them out.")
        if self.method in ("sequences", "tokens") and self.dim is not None:
            raise PMHError(f"`dim`: {method} gives a nuisance for each position already. Leave `dim` out.")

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
