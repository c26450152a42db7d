"""The arms for two tables that need no Trainer. A new one is a function that fits it, and an entry here."""

from collections.abc import Callable
from functools import partial

from pmh_lightning.arms.arm import DirectArm, Setting
from pmh_lightning.arms.constant import CONSTANT
from pmh_lightning.arms.samples import Samples
from pmh_lightning.domains.tables import rivals
from pmh_lightning.domains.tables.adapted import adapted


def _where(holds: Callable[[Samples], bool]) -> Callable[[Setting], bool]:
    return lambda setting: setting.samples is not None and holds(setting.samples)


def _trusted(holds: Callable[[Samples], bool], reason: str) -> Callable[[Setting], str | None]:
    return lambda setting: reason if _where(holds)(setting) else None


def _has_classes(samples: Samples) -> bool:
    return samples.classes is not None


TABLE_ARMS = [
    CONSTANT,
    DirectArm(
        name="linear",
        description="plain logistic or ridge regression",
        trusted_because=_trusted(
            lambda samples: samples.classes is None and samples.pairs is None,
            "This one removes nothing from the inputs, so a true change of the quantity reaches its predictions.",
        ),
        is_plain=True,
        fit=rivals.linear,
    ),
    DirectArm(name="boosting", description="gradient-boosted trees", assumes_no_shift=True, fit=rivals.boosting),
    DirectArm(
        name="own_scale",
        description="a linear model, with each table standardised by its own statistics",
        fit=rivals.own_scale,
    ),
    DirectArm(
        name="own_scale_labelled",
        description="a linear model of both tables' labels, with each table standardised by its own statistics",
        needs="labelled deployment rows to train on",
        applies=_where(lambda samples: len(samples.labelled[1]) > 0),
        fit=rivals.own_scale_labelled,
    ),
    DirectArm(
        name="labelled_only",
        description="a linear model of the deployment's labelled rows alone",
        needs="five or more labelled deployment rows of each class to train on, or ten of a quantity",
        applies=_where(rivals.has_labels_enough),
        fit=rivals.labelled_only,
    ),
    DirectArm(
        name="matched_linear",
        description="a linear model under PMH's penalty",
        needs="two tables that differ, of two columns or more",
        applies=_where(rivals.can_be_matched),
        trusted_because=_trusted(
            lambda samples: samples.classes is None and samples.pairs is not None,
            "This one was fitted to give the same answer on both sides of your pairs.",
        ),
        fit=rivals.matched_linear,
    ),
    DirectArm(
        name="projected_linear",
        description="a linear model, with the nuisance's subspace removed",
        needs="two tables that differ, of two columns or more",
        applies=_where(rivals.can_be_matched),
        fit=rivals.projected_linear,
    ),
    DirectArm(
        name="adapted",
        description="a model that adapts to the deployment's class shares and inputs, as far as they have changed",
        needs="a label that holds classes",
        applies=_where(_has_classes),
        trusted_because=_trusted(_has_classes, "This one has the best record on our benchmark of real shifts."),
        gain_a_change=(-0.14, 0.19, 0.87),
        fit=adapted,
    ),
    DirectArm(
        name="adapted_no_pmh",
        description="adapted without its penalty, which shows PMH's share of it",
        needs="a label that holds classes",
        applies=_where(_has_classes),
        is_control=True,
        is_without_pmh="adapted",
        fit=partial(adapted, pmh=0.0),
    ),
]
