"""What an arm is: when it applies, how it is fitted, and what an export needs of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pmh_lightning._storage.stages import Stage
from pmh_lightning.arms.samples import Samples
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.training.settings import Arguments

#: The searched settings that are the nuisance's and not the callback's.
SIZES = ("sigma", "rank")


@dataclass(frozen=True)
class Setting:
    """What a study has seen of its model and data after one step.

    Attributes:
        nuisance: The nuisance that PMH trains against.
        pmh: The other arguments of ``PMHCallback`` that the user gave.
        is_classifier: Whether the model was seen to give one class for each sample.
        has_batch_norm: Whether it has BatchNorm layers that keep statistics.
        takes_images: Whether the data is known to be images, with pixels from 0 to 1.
        deployment: The deployment's samples as a callback takes them, or None.
        labelled: Those whose labels an arm may read, or None.
        samples: The samples in memory, if a model without a Trainer can be scored as the module is.
    """

    nuisance: Nuisance
    pmh: Mapping[str, Any] = field(default_factory=dict)
    is_classifier: bool = False
    has_batch_norm: bool = False
    takes_images: bool = False
    deployment: Any = None
    labelled: Any = None
    samples: Samples | None = None

    @property
    def pmh_adapts(self) -> bool:
        """Whether PMH's arms adapt to unlabelled samples, which doubles their cost."""
        return Arguments(self.nuisance, unlabelled=self.pmh.get("unlabelled"), adapt=self.pmh.get("adapt")).adapts


@dataclass(frozen=True, kw_only=True)
class Arm:
    """One method of a study. It is a ``NetworkArm`` or a ``DirectArm``.

    Attributes:
        name: What ``--arms`` and the tables call it.
        description: What it is, in words that need no knowledge of the other arms.
        needs: What ``applies`` asks for, in words. A default study leaves out an arm that does not apply.
        applies: Whether it can be fitted.
        is_default: Whether a study that names no arms has it, if it applies.
        adapts: Whether it learns from the deployment, so that a low score on the source is not held against it.
        repeats: Why it would only repeat another arm, if it would. It is then skipped.
        is_control: Whether it is only there to be compared with, so that agreement neither asks nor recommends it.
        is_plain: Whether it is what one would do without this package, which the report measures a gain against.
        assumes_no_shift: Whether it learns from the source alone, so that it may be chosen if nothing has shifted.
        is_without_pmh: The name of the arm that it equals but for PMH's penalty, if there is one.
        gain_a_change: What a prediction that differs from the plain model's has been worth on the benchmark, as a low,
            a middle and a high share of a right answer. The report's expected gain without labels follows from it.
        trusted_because: Why it is recommended unless the study's own samples speak against it, if it is.
    """

    name: str
    description: str
    needs: str = ""
    applies: Callable[[Setting], bool] = lambda setting: True
    is_default: Callable[[Setting], bool] = lambda setting: True
    adapts: Callable[[Setting], bool] = lambda setting: False
    repeats: Callable[[Setting], str | None] = lambda setting: None
    is_control: bool = False
    is_plain: bool = False
    assumes_no_shift: bool = False
    is_without_pmh: str | None = None
    gain_a_change: tuple[float, float, float] | None = None
    trusted_because: Callable[[Setting], str | None] = lambda setting: None


@dataclass(frozen=True, kw_only=True)
class NetworkArm(Arm):
    """It trains the user's module with one callback, on each seed. It is exported as its weights and a config.

    Attributes:
        callback: The callback's class, or a function that makes it.
        arguments: Its own arguments. One that is None takes the study's, as ``callback_arguments`` says.
        is_pmh: Whether the callback is a ``PMHCallback``, which takes all the study's arguments.
        searched: The settings that a search may change, or None for all.
        may_fail: Whether a default study goes on without it if it cannot train the model.
    """

    callback: Callable[..., Any]
    arguments: Callable[[Setting], dict[str, Any]]
    is_pmh: bool = False
    searched: tuple[str, ...] | None = None
    may_fail: bool = False


@dataclass(frozen=True)
class Fit:
    """The model of a ``DirectArm``, with what the arm found out about the deployment, in words and as class shares."""

    model: Stage
    finding: str = ""
    shares: list[float] | None = None
    #: Whether nothing tells the deployment from the source, so that the source's validation samples can choose.
    is_like_source: bool = False


@dataclass(frozen=True, kw_only=True)
class DirectArm(Arm):
    """It needs no Trainer and has no seeds. The model that ``fit`` gives is stored, scored and exported as it is."""

    fit: Callable[[Samples], Fit]


def callback_arguments(
    own: Mapping[str, Any],
    shared: Mapping[str, Any],
    values: Mapping[str, Any],
    resize: Callable[..., Any],
    *,
    is_pmh: bool,
) -> dict[str, Any]:
    """Those of a ``NetworkArm``'s callback, as objects for a run or as config entries for an export.

    ``shared`` are the study's arguments of ``PMHCallback``, and ``values`` are a search's. ``resize`` takes a nuisance
    and any of the ``SIZES``.

    >>> own, shared = {"encoder": None, "steps": 3}, {"encoder": "body", "cap": 1}
    >>> callback_arguments(own, shared, {"steps": 5}, dict, is_pmh=False)
    {'encoder': 'body', 'steps': 5}
    """
    arguments = dict(shared) if is_pmh else {}
    for name, value in own.items():
        takes_shared = value is None and name in ("nuisance", "encoder", "layers", "inject")
        arguments[name] = shared.get(name) if takes_shared else value
    sizes = {name: values[name] for name in SIZES if name in values}
    if sizes:
        arguments["nuisance"] = resize(nuisance=arguments["nuisance"], **sizes)
    return arguments | {name: value for name, value in values.items() if name not in SIZES}
