"""The arms that need no Trainer, by name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pmh_lightning._portable import Stage
from pmh_lightning.study.tables import adapted, closed_forms, rivals
from pmh_lightning.study.tables.sides import Sides, Splits


@dataclass(frozen=True)
class TableArm:
    """It has no seed, and so runs once in a study.

    Attributes:
        description: For the report.
        fit: Gives the model for the deployment's rows.
        needs: What ``applies`` asks of the data, in words.
        at_home: For an arm that scales each side by itself, turns that model into the one for the source's rows.
    """

    description: str
    fit: Callable[[Sides], Stage]
    needs: str = "two tables"
    applies: Callable[[Splits], bool] = lambda splits: splits.training.is_table
    at_home: Callable[[Stage, Sides], Stage] = lambda model, sides: model


def _has_classes(splits: Splits) -> bool:
    return splits.training.is_table and splits.training.classes is not None


TABLE_ARMS = {
    "constant": TableArm(
        "the commonest class or the mean, for every sample",
        rivals.constant,
        "two tables or two image folders",
        lambda splits: True,
    ),
    "linear": TableArm("logistic or ridge regression", rivals.linear),
    "boosting": TableArm("gradient-boosted trees", rivals.boosting),
    "own_scale": TableArm(
        "the linear model, with each side standardised by its own statistics",
        rivals.own_scale,
        at_home=rivals.own_scale_at_home,
    ),
    "own_scale_labelled": TableArm(
        "own_scale, trained on the deployment's labelled rows too",
        rivals.own_scale_labelled,
        "two tables, with labels for some of the deployment's rows",
        lambda splits: splits.training.is_table and len(splits.all_but_test.labelled[1]) > 0,
        rivals.own_scale_at_home,
    ),
    "labelled_only": TableArm(
        "the linear model, trained on the deployment's labelled rows alone",
        rivals.labelled_only,
        "two tables, with labelled deployment rows to train on",
        lambda splits: splits.training.is_table and len(splits.training.labelled[1].unique()) > 1,
        rivals.own_scale_at_home,
    ),
    "matched_linear": TableArm(
        "the linear model under PMH's penalty, in closed form",
        closed_forms.matched_linear,
        "two tables that differ, of two columns or more",
        closed_forms.can_be_matched,
    ),
    "projected_linear": TableArm(
        "the linear model, after the nuisance's subspace is removed",
        closed_forms.projected_linear,
        "two tables that differ, of two columns or more",
        closed_forms.can_be_matched,
    ),
    "adapted": TableArm(
        "an ensemble of a linear and a kernel model, with own scaling, self-training and PMH along each class's move",
        adapted.adapted,
        "two tables with classes",
        _has_classes,
        adapted.at_home,
    ),
    "adapted_no_pmh": TableArm(
        "adapted without its penalty, which shows PMH's share of it",
        partial(adapted.adapted, pmh=0.0),
        "two tables with classes",
        _has_classes,
        adapted.at_home,
    ),
}
