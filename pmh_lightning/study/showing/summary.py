"""A study in words and rows, as the terminal and the report both show it."""

from pmh_lightning.nuisance.controls import ARMS
from pmh_lightning.report.tables import Table, number
from pmh_lightning.study.judging.agreement import AGREEMENTS, COMMONEST_ANSWER
from pmh_lightning.study.judging.statistics import CONFIDENCE, Interval, interval
from pmh_lightning.study.judging.verdict import FEWEST_SEEDS
from pmh_lightning.study.result import StudyResult
from pmh_lightning.study.tuning import Values

_UNEVEN = {"balanced_accuracy": "balanced", "auc": "AUC"}


def intervals(result: StudyResult) -> str:
    covered = "the seeds and the choice of test samples" if result.row_errors.get("clean") else "the seeds alone"
    covered = f"the {result.folds} folds, allowing for their overlap" if result.folds else covered
    return f"Means, with {CONFIDENCE:.0%} confidence intervals that cover {covered}."


def title_of_verdict(result: StudyResult) -> str:
    return f"PMH's effect on {result.score} {'in deployment' if result.is_simulated else 'under the shift'}"


def table(result: StudyResult) -> Table:
    """A row for each arm, with its scores. A simulated score is none of them, since it would read as a ranking."""
    metrics = ["clean"] if result.is_simulated else ["clean", "shifted"]
    means, uneven = (
        [result.means(metric) for metric in metrics],
        {} if result.is_simulated else _means_by_title(result, _UNEVEN),
    )
    rows = []
    for arm in result.arms:
        runs = [run for run in result.runs if run.arm == arm]
        finished = [run.seconds for run in runs if not run.diverged]
        count = str(len(runs)) if len(finished) == len(runs) else f"{len(finished)} of {len(runs)}"
        seconds = interval(finished)
        scores = [*(_spread(by_arm[arm]) for by_arm in means), *(_mean(by_arm[arm]) for by_arm in uneven.values())]
        rows.append([arm, "–" if runs[0].model else count, *scores, f"{seconds.mean:.1f}" if seconds else "–"])
    return Table("arms", ["arm", "seeds", *metrics, *uneven, "fit, s"], rows)


def share_of_pmh(result: StudyResult) -> str:
    """Within an arm that was also run without the penalty."""
    shifted = result.means("shifted")
    for without in result.arms:
        whole = result._record(without).is_without_pmh
        error = result.row_errors.get("shifted", {}).get(f"{whole}-{without}")
        first, second = shifted.get(str(whole)), shifted[without]
        if error is not None and first and second:
            change = interval([first.mean - second.mean], error, has_seeds=False)
            return f"Within {whole}, PMH changed {result.score} by {change.as_change()}." if change else ""
    return ""


def shifted_in_a_word(result: StudyResult) -> str:
    return "simulated" if result.is_simulated else "shifted"


def in_words(values: Values) -> str:
    return ", ".join(f"{name} {'× ' * (name == 'sigma')}{value:g}" for name, value in values.items()) or "as given"


def table_of_choices(result: StudyResult) -> Table:
    """A row for each arm of the search, of which there may be none."""
    rows = []
    for arm in dict.fromkeys(["erm", *result.arms]):
        trials = result._trials_of(arm)
        if trials:
            best = result._rule.best(trials) or trials[0]
            rows.append([arm, in_words(best.values), str(len(trials)), number(best.clean), number(best.shifted)])
    header = ["arm", "chosen", "trials", "validation, clean", f"validation, {shifted_in_a_word(result)}"]
    return Table("choices", header, rows, text_columns=2)


def table_of_agreement(result: StudyResult) -> Table:
    """Means alone: the pairs of seeds are not independent, so an interval over them would mislead."""
    means = _means_by_title(result, AGREEMENTS | {COMMONEST_ANSWER: "commonest class"})
    rows = [[arm, *(_mean(m[arm]) for m in means.values())] for arm in result.arms if means]
    return Table("agreement", ["agreement of", *means], rows)


def table_by_shift(result: StudyResult) -> Table:
    """A row for each of the data's own shifts, of which there may be none."""
    rows = [
        [name, *map(_spread, result.means(f"shifted/{name}").values())] for name in result._metrics_under("shifted/")
    ]
    return Table("shifts", ["shift", *result.arms], rows)


def table_of_geometry(result: StudyResult) -> Table:
    names = {
        "drift": "drift",
        "tdi": "TDI",
        "layout_tdi": "layout TDI",
        "jacobian_norm": "Jacobian norm, features",
        "output_jacobian_norm": "Jacobian norm, output",
    }
    means = _means_by_title(result, names)
    arms = [arm for arm in result.arms if arm not in result._seedless]
    return Table("geometry", ["arm", *means], [[arm, *(_spread(m[arm]) for m in means.values())] for arm in arms])


def clean_cost(result: StudyResult) -> str:
    change = result.clean_change
    if change is None:
        return "The cost on clean data is not known: it needs finished runs of the arms `matched` and `erm`."
    gain = change if result.higher_is_better else -change
    if gain.high < 0:
        meaning = "a real cost" + (
            f", though below the margin of {result.margin:.3g}" if gain.low > -result.margin else ""
        )
    elif gain.low > 0:
        meaning = "a gain"
    elif gain.low > -result.margin:
        meaning = f"no cost as large as the margin of {result.margin:.3g}"
    else:
        meaning = "these runs neither show a cost nor rule one out"
    return f"On clean data, PMH changed {result.score} by {change.as_change()} against plain training: {meaning}."


def against_baselines(result: StudyResult) -> list[str]:
    """How the baselines and the rivals compare with ``matched`` on the shifted score, a sentence for each outcome."""
    by_sentence: dict[str, list[str]] = {}
    for arm, gain in _gains(result).items():
        is_in_verdict = arm in ARMS or "pmh" in (result._record(arm).callback or {})
        if is_in_verdict or result.is_simulated or gain.count < FEWEST_SEEDS:
            continue
        if gain.high < 0:
            sentence = "PMH is beaten by {}."
        elif gain.high < result.margin:
            sentence = "PMH is no better than {}, to within the margin."
        elif gain.low > 0:
            sentence = "PMH beats {}."
        else:
            sentence = "These runs do not tell PMH apart from {}."
        by_sentence.setdefault(sentence, []).append(arm)
    return [sentence.format(", ".join(arms)) for sentence, arms in by_sentence.items()]


def prediction_and_outcome(result: StudyResult) -> str | None:
    """The preflight predicts whether matching works: whether it beats plain training and unmatched directions."""
    if result.preflight is None or result.preflight.status == "not measured":
        return None
    if result.is_simulated:
        return "Without labels from deployment, these runs cannot test it."
    gains = {arm: gain for arm, gain in _gains(result).items() if arm in ("erm", "isotropic", "wrong")}
    settled = {arm: gain for arm, gain in gains.items() if gain.count >= FEWEST_SEEDS}
    level = [arm for arm, gain in settled.items() if gain.high < result.margin]
    if level:
        worked, outcome = False, f"matched did not beat {' or '.join(level)}"
    elif "erm" in settled and all(arm in settled and gain.low > 0 for arm, gain in gains.items()):
        worked, outcome = True, f"matched beat {', '.join(gains)}"
    else:
        return "These runs do not settle whether matched beats plain training and unmatched directions."
    if result.preflight.status == "caution":
        return f"Under the shift, {outcome}; the preflight had left that open."
    held = worked == (result.preflight.status == "pass")
    return f"Under the shift, {outcome}, so the prediction {'held' if held else 'failed'}."


def notes(result: StudyResult) -> list[str]:
    """Arms that were skipped, runs that diverged, warnings, and searches that fell short."""
    lines = [f"{arm} was skipped: {reason}." for arm, reason in result.skipped.items()]
    for arm in result.arms:
        runs = [run for run in result.runs if run.arm == arm]
        seeds = [str(run.seed) for run in runs if run.diverged]
        if seeds:
            lines.append(f"{arm} diverged to NaN or infinity on seed {', '.join(seeds)}; the means leave that out.")
        lines += [f"{arm}: {warning}" for warning in dict.fromkeys(w for run in runs for w in run.warnings)]
    for arm in result.arms:
        trials = result._trials_of(arm)
        best = result._rule.best(trials)
        if trials and best is None:
            lines.append(f"{arm}: every trial of the search failed, so it ran as given. {trials[0].problem}")
        elif best is not None and result._rule.excess(best):
            lines.append(f"{arm}: no trial kept within {result.clean_limit:g} of erm's clean score; the nearest ran.")
    if result.settings.get("split") == "val":
        lines.append("These figures are from the validation data.")
    return lines


def _means_by_title(result: StudyResult, titles: dict[str, str]) -> dict[str, dict[str, Interval | None]]:
    """Of the metrics that any run has."""
    means = {title: result.means(name) for name, title in titles.items()}
    return {title: by_arm for title, by_arm in means.items() if any(by_arm.values())}


def _gains(result: StudyResult) -> dict[str, Interval]:
    differences = result.verdicts["score"].differences
    return {arm: difference if result.higher_is_better else -difference for arm, difference in differences.items()}


def _mean(value: Interval | None) -> str:
    return number(value.mean if value else None)


def _spread(value: Interval | None) -> str:
    return value.as_spread() if value else "–"
