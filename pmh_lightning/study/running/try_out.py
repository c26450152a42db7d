"""A few steps of each arm and one batch of evaluation meet, in seconds, the errors that would end a study hours in."""

import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from pmh_lightning._compat import AnyBatchNorm
from pmh_lightning._probing import scores
from pmh_lightning.arms.arm import NetworkArm, Setting
from pmh_lightning.arms.samples import Splits
from pmh_lightning.domains.data import TwoDomains
from pmh_lightning.errors import DataWarning, PMHError, PMHWarning
from pmh_lightning.estimate import Estimated
from pmh_lightning.nuisance.base import innermost
from pmh_lightning.nuisance.transform import name_of
from pmh_lightning.study.result import Job
from pmh_lightning.study.running.assessment import FitRecord
from pmh_lightning.study.running.contents import contents_of
from pmh_lightning.study.running.evaluation import Fitted, Logged
from pmh_lightning.study.running.experiment import ONE_BATCH, Experiment, Scoring
from pmh_lightning.study.running.identity import describe, describe_trainer
from pmh_lightning.study.running.lineup import Lineup
from pmh_lightning.study.running.pace import Pace, ScoringWork
from pmh_lightning.study.tuning import Tuning


@dataclass(frozen=True)
class TryOut:
    #: With the data's own arms, and what was seen of the model and the data.
    lineup: Lineup
    #: Those to run.
    arms: list[str]
    #: Why any other that applies is not run.
    skipped: dict[str, str]
    #: For the arms that need no Trainer, if any applies.
    splits: Splits | None
    scoring: Scoring
    settings: dict[str, Any]
    fingerprint: list[float]
    contents: dict[str, Any]
    findings: FitRecord
    #: By arm, a few training inputs under its perturbation.
    samples: dict[str, Tensor]
    paces: dict[str, Pace]
    scoring_work: ScoringWork
    #: Of the first arm that has one.
    plan: str | None
    #: Whether the shifted score is under the nuisance that is trained against, for want of any other shift.
    shift_is_the_nuisance: bool
    #: What the data warned of.
    notes: list[str]
    trainer: Trainer
    #: The DataModule, if it is of a source and a deployment.
    domains: TwoDomains | None


def try_out(
    experiment: Experiment,
    named: Sequence[str] | None,
    score: str | None,
    higher_is_better: bool | None,
    tuning: Tuning | None,
) -> TryOut:
    """``named`` are the arms that the user asked for, if any."""
    evaluation = experiment.evaluation
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore", PMHWarning)  # a few steps are not a run
        warnings.simplefilter("always", DataWarning)
        fitted = experiment.fit(Job("erm", 0), "check")
        domains = fitted.data if isinstance(fitted.data, TwoDomains) else None
        if domains is not None:
            domains.prepare("fit")  # a spawned process keeps what it read to itself
        logged = evaluation.run(fitted, {**experiment.trainer, **ONE_BATCH}, None, None)
        score = evaluation.score_name(score, logged)
        higher_is_better = scores.direction_of(score) if higher_is_better is None else higher_is_better
        measured = evaluation.metrics(logged, score, higher_is_better)
        val_score = _val_score(experiment, fitted, score, tuning)
        splits = _splits(experiment, domains, logged, measured)
        setting = _setting(experiment.arms.setting, fitted, domains, logged.row_scores(measured), logged, splits)
        lineup = replace(experiment.arms, setting=setting, of_data=() if domains is None else domains.arms())
        arms, skipped = lineup.choose(named)
        timed = {}
        for arm in (lineup.arms[name] for name in arms):
            if not isinstance(arm, NetworkArm):
                continue
            try:
                timed[arm.name] = experiment.with_arms(lineup).fit(Job(arm.name, 0), "pace").findings
            except PMHError as error:
                if named is not None or not arm.may_fail:
                    raise
                skipped[arm.name] = f"it cannot train this model ({str(error).rstrip('.')})"
    for other in (warning for warning in caught if warning.category is not DataWarning):
        warnings.warn_explicit(other.message, other.category, other.filename, other.lineno)
    module, data, nuisance, pmh = fitted.module, fitted.data, lineup.nuisance, lineup.pmh
    settings = {
        "module": {"class": type(module).__name__, "parameters": sum(p.numel() for p in module.parameters())}
        | describe(module.hparams),
        "data": {"class": type(data).__name__} | describe(getattr(data, "hparams", {})),
        "nuisance": describe(nuisance),
        "estimated_from": nuisance.method if isinstance(nuisance, Estimated) else None,
        "shift": evaluation.shift_in_words(logged),
        "pmh": describe(pmh) | ({"distance": name_of(pmh["distance"])} if pmh.get("distance") else {}),
        "baselines": describe(experiment.arms.baselines),
        "trainer": describe_trainer(experiment.trainer, fitted.trainer.world_size),
        "split": evaluation.split,
        "start_from": experiment.start_from and experiment.start_from.name,
        "tune": tuning and describe(vars(tuning)),
    } | ({"folds": experiment.folds} if experiment.folds else {})
    return TryOut(
        lineup,
        [arm for arm in arms if arm not in skipped],
        skipped,
        splits,
        Scoring(score, higher_is_better, val_score),
        settings,
        [measured[name] for name in ("drift", "tdi", "clean", "shifted")],
        contents_of(module, data, fitted.trainer),
        fitted.findings,
        {arm: found.sample for arm, found in ({"erm": fitted.findings} | timed).items() if found.sample is not None},
        {arm: found.pace for arm, found in timed.items() if found.pace is not None},
        fitted.scoring_work,
        next((found.plan for found in timed.values() if found.plan), None),
        bool(logged.by_strength) and evaluation.shift is None and evaluation.shifted_data is None,
        list(dict.fromkeys(str(warning.message) for warning in caught if warning.category is DataWarning)),
        fitted.trainer,
        domains,
    )


def _splits(
    experiment: Experiment, domains: TwoDomains | None, logged: Logged, measured: dict[str, float]
) -> Splits | None:
    """None unless a model without a Trainer can be scored as the module is: on the same data, by the same measure."""
    evaluation, answers = experiment.evaluation, logged.answers["clean"]
    if domains is None or experiment.folds or evaluation.shift or evaluation.shifted_data:
        return None
    if not answers or answers[0] is None:  # a spawned process keeps its answers to itself
        return None
    is_usual = math.isclose(next(answers[0].row_scores()).mean(), measured["clean"], rel_tol=1e-4, abs_tol=1e-7)
    return domains.splits() if is_usual else None


def _setting(
    given: Setting,
    fitted: Fitted,
    domains: TwoDomains | None,
    row_scores: dict[str, Tensor],
    logged: Logged,
    splits: Splits | None,
) -> Setting:
    """The deployment's samples are those that PMH estimates from or adapts to, or else the data's own."""
    estimates = (part for part in innermost(given.nuisance) if isinstance(part, Estimated))
    between = next((part for part in estimates if part.method in ("domains", "domain_gram", "class_moves")), None)
    unlabelled = given.pmh["unlabelled"] if given.pmh_adapts else None
    deployment = unlabelled if between is None else between.target
    labelled = between.target if between is not None and between.options.get("by_class") else None
    if domains is not None:
        deployment = "target_set" if deployment is None else deployment
        labelled = "labelled_set" if len(domains.labelled_set) > 1 else None  # type: ignore[arg-type]
    return replace(
        given,
        is_classifier="clean" in row_scores and bool(logged.clean_answers()),
        has_batch_norm=any(isinstance(m, AnyBatchNorm) and m.running_mean is not None for m in fitted.module.modules()),
        takes_images=domains is not None and domains.reading.inputs().get("kind") == "images",
        deployment=deployment,
        labelled=labelled,
        samples=None if splits is None else splits.training,
    )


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
