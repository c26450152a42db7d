"""A few steps of each arm and one batch of evaluation meet, in seconds, the errors that would end a study hours in."""

import math
import re
import warnings
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from pmh_lightning._probing import scores
from pmh_lightning.callbacks import Baseline
from pmh_lightning.errors import DataWarning, PMHError, PMHWarning
from pmh_lightning.nuisance.transform import name_of
from pmh_lightning.study.result import Job
from pmh_lightning.study.running.assessment import FitRecord
from pmh_lightning.study.running.evaluation import Fitted, Logged
from pmh_lightning.study.running.experiment import ONE_BATCH, Experiment, Scoring
from pmh_lightning.study.running.identity import describe, describe_trainer
from pmh_lightning.study.running.pace import Pace
from pmh_lightning.study.running.rivals import RIVALS, Setting
from pmh_lightning.study.tables.arms import TABLE_ARMS
from pmh_lightning.study.tables.sides import Splits
from pmh_lightning.study.tuning import Tuning


@dataclass(frozen=True)
class TryOut:
    #: Those that apply to this model and data.
    arms: list[str]
    #: The callbacks of those that are rivals.
    rivals: dict[str, Baseline]
    #: Why a rival that seemed to apply could not run.
    skipped: dict[str, str]
    #: For the arms that need no Trainer, if any applies.
    splits: Splits | None
    scoring: Scoring
    settings: dict[str, Any]
    fingerprint: list[float]
    findings: FitRecord
    #: By arm, a few training inputs under its perturbation.
    samples: dict[str, Tensor]
    paces: dict[str, Pace]
    #: Of the first arm that has one.
    plan: str | None
    #: Whether the shifted score is under the nuisance that is trained against, for want of any other shift.
    shift_is_the_nuisance: bool
    #: What the data warned of.
    notes: list[str]
    trainer: Trainer


def try_out(
    experiment: Experiment,
    arms: list[str],
    are_named: bool,
    score: str | None,
    higher_is_better: bool | None,
    tuning: Tuning | None,
) -> TryOut:
    """A rival that does not apply is left out of ``arms`` or, if they ``are_named`` by the user, is an error."""
    evaluation = experiment.evaluation
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore", PMHWarning)  # a few steps are not a run
        warnings.simplefilter("always", DataWarning)
        fitted = experiment.fit(Job("erm", 0), "check")
        logged = evaluation.run(fitted, {**experiment.trainer, **ONE_BATCH}, None, None)
        score = evaluation.score_name(score, logged)
        higher_is_better = scores.direction_of(score) if higher_is_better is None else higher_is_better
        measured = evaluation.metrics(logged, score, higher_is_better)
        val_score = _val_score(experiment, fitted, score, tuning)
        splits = _splits(experiment, arms, fitted, logged, measured)
        rivals = _rivals(experiment, arms, fitted, logged, measured)
        experiment = experiment.with_rivals(rivals)
        needs = {arm: need for arm in arms if (need := _unmet_need(arm, experiment, splits))}
        for arm in needs if are_named else ():
            raise PMHError(f"`arms`: {arm} needs {needs[arm]}. Leave that arm out.")
        arms = [arm for arm in arms if arm not in needs]
        timed, skipped = {}, {}
        for arm in (arm for arm in arms if not experiment.arms.needs_no_trainer(arm)):
            try:
                timed[arm] = experiment.fit(Job(arm, 0), "pace").findings
            except PMHError as error:
                if are_named or arm not in rivals:
                    raise
                skipped[arm] = f"it cannot train this model ({str(error).rstrip('.')})"
    for other in (warning for warning in caught if warning.category is not DataWarning):
        warnings.warn_explicit(other.message, other.category, other.filename, other.lineno)
    module, data, pmh = fitted.module, fitted.data, experiment.arms.pmh
    settings = {
        "module": {"class": type(module).__name__, "parameters": sum(p.numel() for p in module.parameters())}
        | describe(module.hparams),
        "data": {"class": type(data).__name__} | describe(getattr(data, "hparams", {})),
        "nuisance": describe(experiment.arms.nuisance),
        "shift": evaluation.shift_in_words(logged),
        "pmh": describe(pmh) | ({"distance": name_of(pmh["distance"])} if pmh.get("distance") else {}),
        "baselines": describe(experiment.arms.baselines),
        "trainer": describe_trainer(experiment.trainer, fitted.trainer.world_size),
        "split": evaluation.split,
        "start_from": experiment.start_from and experiment.start_from.name,
        "tune": tuning and describe(vars(tuning)),
    } | ({"folds": experiment.folds} if experiment.folds else {})
    return TryOut(
        [arm for arm in arms if arm not in skipped],
        rivals,
        skipped,
        splits,
        Scoring(score, higher_is_better, val_score),
        settings,
        [measured[name] for name in ("drift", "tdi", "clean", "shifted")],
        fitted.findings,
        {arm: found.sample for arm, found in ({"erm": fitted.findings} | timed).items() if found.sample is not None},
        {arm: found.pace for arm, found in timed.items() if found.pace is not None},
        next((found.plan for found in timed.values() if found.plan), None),
        bool(logged.by_strength) and evaluation.shift is None and evaluation.shifted_data is None,
        list(dict.fromkeys(str(warning.message) for warning in caught if warning.category is DataWarning)),
        fitted.trainer,
    )


def _splits(
    experiment: Experiment, arms: list[str], fitted: Fitted, logged: Logged, measured: dict[str, float]
) -> Splits | None:
    """None unless a model without a Trainer can be scored as the module is: on the same data, by the same measure."""
    evaluation, answers = experiment.evaluation, logged.answers["clean"]
    if experiment.folds or evaluation.shift or evaluation.shifted_data:
        return None
    if not any(map(experiment.arms.needs_no_trainer, arms)):
        return None
    # A spawned process keeps its answers to itself, and this process has no data then.
    if not answers or answers[0] is None:
        return None
    is_usual = math.isclose(next(answers[0].row_scores()).mean(), measured["clean"], rel_tol=1e-4, abs_tol=1e-7)
    return Splits.of(fitted.data) if is_usual else None


def _rivals(
    experiment: Experiment, arms: list[str], fitted: Fitted, logged: Logged, measured: dict[str, float]
) -> dict[str, Baseline]:
    answers = logged.answers["clean"][0] if "clean" in logged.row_scores(measured) else None
    is_classifier = answers is not None and not answers.labels.is_floating_point()
    setting = Setting(experiment.arms.nuisance, fitted.module, fitted.data, is_classifier)
    wanted = {arm: RIVALS[arm] for arm in arms if arm in RIVALS and arm not in experiment.arms.baselines}
    return {arm: rival.callback(rows) for arm, rival in wanted.items() if (rows := rival.rows(setting)) is not None}


def _unmet_need(arm: str, experiment: Experiment, splits: Splits | None) -> str | None:
    if arm in RIVALS and arm not in {**experiment.arms.rivals, **experiment.arms.baselines}:
        return RIVALS[arm].needs
    if not experiment.arms.needs_no_trainer(arm):
        return None
    if splits is None:
        return f"{TABLE_ARMS[arm].needs}, scored on their own samples by accuracy or RMSE"
    return None if TABLE_ARMS[arm].applies(splits) else TABLE_ARMS[arm].needs


def _val_score(experiment: Experiment, fitted: Fitted, score: str, tuning: Tuning | None) -> str | None:
    """Only a search needs one. Without it, an export must be told its arm."""
    evaluation = experiment.evaluation
    try:
        if experiment.trainer.get("limit_val_batches") == 0:
            raise PMHError("`trainer.limit_val_batches` is 0.")
        logged = evaluation.on_validation(fitted, {**experiment.trainer, **ONE_BATCH}, None)
        usual = [re.sub(r"(?i)(?<![a-z])test(?![a-z])", word, score) for word in ("val", "valid", "validation")]
        given = tuning and tuning.score
        name = given or next((name for name in usual if name in logged.clean), None)
        if name is None:
            raise PMHError(f"`validation_step` does not log {usual[0]!r}. Pass the name of its score as `tune.score`.")
        evaluation.metrics(logged, scores.score_name(name, logged.clean, "validation_step"), True)
    except Exception as error:  # a module that was never meant to be validated so can fail in any way
        if tuning is None:
            return None
        raise PMHError(f"`tune`: the search needs the score on validation data. {error}") from error
    return name
