"""The arms that train the user's own module: PMH, its controls and its rivals."""

import copy
from typing import Any

from pmh_lightning.arms.arm import SIZES, NetworkArm, Setting
from pmh_lightning.callbacks import (
    AdaptiveBatchNorm,
    Baseline,
    JointTraining,
    PMHCallback,
    Projection,
    SelfTraining,
    TrivialAugment,
)
from pmh_lightning.callbacks.baselines.projection import can_be_projected_out
from pmh_lightning.estimate import Estimated
from pmh_lightning.nuisance import Isotropic, Subspace
from pmh_lightning.nuisance.base import innermost


def _of_pmh(name: str, description: str, **options: Any) -> NetworkArm:
    options.setdefault("arguments", lambda setting: {"arm": name})
    options.setdefault("adapts", lambda setting: name != "erm" and setting.pmh_adapts)
    # Beside adaptation, the nuisance's direction is a small matter, and each arm costs twice as much.
    options.setdefault("is_default", lambda setting: name in ("erm", "augment", "matched") or not setting.pmh_adapts)
    return NetworkArm(name=name, description=description, callback=PMHCallback, is_pmh=True, **options)


def _repeats_matched(setting: Setting) -> str | None:
    is_isotropic = all(
        part.method == "noise" if isinstance(part, Estimated) else isinstance(part, Isotropic)
        for part in innermost(setting.nuisance)
    )
    return "the nuisance is isotropic, so it would be the same as matched" if is_isotropic else None


def _leaves_directions(setting: Setting) -> bool:
    """Whether anything would be left of the input with the nuisance projected out."""
    subspaces = [part.basis for part in innermost(setting.nuisance) if isinstance(part, Subspace)]
    return can_be_projected_out(setting.nuisance) and all(len(basis) < basis[0].numel() for basis in subspaces)


NETWORK_ARMS = [
    _of_pmh("erm", "the network, trained plainly", searched=(), is_plain=True),
    _of_pmh("augment", "the network, trained on as many perturbed samples as PMH sees", searched=("fraction", *SIZES)),
    _of_pmh("matched", "the network, trained with PMH's penalty along the nuisance"),
    _of_pmh(
        "isotropic",
        "the network, with the penalty on noise of the same energy in all directions",
        repeats=_repeats_matched,
        is_control=True,
    ),
    _of_pmh(
        "wrong",
        "the network, with the penalty on noise of the same energy in a random subspace",
        repeats=_repeats_matched,
        is_control=True,
    ),
    _of_pmh("signal", "the network, with the penalty along the directions that carry the label", is_control=True),
    NetworkArm(
        name="projection",
        description="the network, with the nuisance's subspace removed from every input",
        needs="a nuisance that is confined to a subspace",
        applies=_leaves_directions,
        callback=Projection,
        arguments=lambda setting: {"nuisance": None, "encoder": None, "inject": None},
        searched=("rank",),
    ),
    _of_pmh(
        "augment_full",
        "the network, trained with every sample perturbed",
        repeats=lambda setting: "augment perturbs every sample already" if setting.pmh.get("fraction") == 1 else None,
        arguments=lambda setting: {"arm": "augment", "fraction": 1.0},
        searched=SIZES,
    ),
    NetworkArm(
        name="trivial_augment",
        description="the network, trained with TrivialAugment",
        needs="two folders of images",
        applies=lambda setting: setting.takes_images,
        callback=TrivialAugment,
        arguments=lambda setting: {"encoder": None},
        searched=(),
        may_fail=True,
    ),
    NetworkArm(
        name="self_training",
        description="the network, trained on its own guesses for the deployment's samples too",
        needs="a classifier, and samples from the deployment",
        applies=lambda setting: setting.is_classifier and setting.deployment is not None,
        adapts=lambda setting: True,
        callback=SelfTraining,
        arguments=lambda setting: {"target": setting.deployment, "encoder": None},
        searched=("weight",),
        may_fail=True,
    ),
    NetworkArm(
        name="batch_norm",
        description="the network, with BatchNorm's statistics taken from the deployment's samples",
        needs="a model with BatchNorm, and samples from the deployment",
        applies=lambda setting: setting.has_batch_norm and setting.deployment is not None,
        adapts=lambda setting: True,
        callback=AdaptiveBatchNorm,
        arguments=lambda setting: {"target": setting.deployment, "encoder": None},
        searched=(),
        may_fail=True,
    ),
    NetworkArm(
        name="labelled",
        description="the network, trained on the deployment's labelled samples too",
        needs="labelled samples from the deployment to train on",
        applies=lambda setting: setting.labelled is not None,
        adapts=lambda setting: True,
        callback=JointTraining,
        arguments=lambda setting: {"labelled": setting.labelled, "encoder": None},
        searched=("weight",),
        may_fail=True,
    ),
]


def arm_of_baseline(name: str, baseline: Baseline) -> NetworkArm:
    """A user's own callback, of which each run gets a copy."""

    def changed(**arguments: Any) -> Baseline:
        if isinstance(baseline, Projection) and arguments["nuisance"] is not baseline.nuisance:
            return Projection(arguments["nuisance"])._within(*baseline._names)
        made = copy.copy(baseline)
        for name, value in arguments.items():
            setattr(made, name, value)
        return made

    own = {"nuisance": baseline.nuisance} if isinstance(baseline, Projection) else {}
    return NetworkArm(
        name=name,
        description=f"the network, with your baseline {type(baseline).__name__}",
        callback=changed,
        arguments=lambda setting: own,
        searched=("rank",) if own else ("weight",),
    )
