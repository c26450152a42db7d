"""A study in words and rows, as the terminal and the report both show it."""

from pmh_lightning.nuisance.controls import ARMS
from pmh_lightning.report.tables import Table, number
from pmh_lightning.study.judging.agreement import AGREEMENTS
from pmh_lightning.study.judging.statistics import CONFIDENCE, Interval, interval
from pmh_lightning.study.judging.verdict import FEWEST_SEEDS
from pmh_lightning.study.result import METRICS, StudyResult
from pmh_lightning.study.running.arms import PROJECTION
from pmh_lightning.study.tuning import Values

INTERVALS = f"Means over seeds, with {CONFIDENCE:.0%} confidence intervals."


def titles(result: StudyResult) -> dict[str, str]:
    """Of the verdicts."""
    where = "in deployment" if result.is_simulated else "under the shift"
    return {"score": f"{result.score} {where}", "drift": "Feature drift under the shift"}


def table(result: StudyResult) -> Table:
    """A row for each arm."""
    means = [result.means(metric) for metric in METRICS]
    rows = []
    for arm in result.arms:
        runs = [run for run in result.runs if run.arm == arm]
        finished = [run.seconds for run in runs if not run.diverged]
        count = str(len(runs)) if len(finished) == len(runs) else f"{len(finished)} of {len(runs)}"
        seconds = interval(finished)
        rows.append(
            [arm, count, *(_spread(by_arm[arm]) for by_arm in means), f"{seconds.mean:.1f}" if seconds else "–"]
        )
    return Table("arms", ["arm", "seeds", "clean", shifted_in_a_word(result), "drift", "TDI", "fit, s"], rows)


def shifted_in_a_word(result: StudyResult) -> str:
    return "simulated" if result.is_simulated else "shifted"


def in_words(values: Values) -> str:
    return ", ".join(f"{name} {'× ' * (name == 'sigma')}{value:g}" for name, value in values.items()) or "as given"


def table_of_choices(result: StudyResult) -> Table:
    """A row for each arm of the search, of which there may be none."""
    rows = []
    for arm in dict.fromkeys(["erm", *result.arms]):
        if trials := result._trials_of(arm):
            best = result._rule.best(trials) or trials[0]
            rows.append([arm, in_words(best.values), str(len(trials)), number(best.clean), number(best.shifted)])
    header = ["arm", "chosen", "trials", "validation, clean", f"validation, {shifted_in_a_word(result)}"]
    return Table("choices", header, rows, text_columns=2)


def table_of_agreement(result: StudyResult) -> Table:
    """Means alone: the pairs of seeds are not independent, so an interval over them would mislead."""
    means = {title: found for name, title in AGREEMENTS.items() if any((found := result.means(name)).values())}
    rows = [[arm, *(_mean(m[arm]) for m in means.values())] for arm in result.arms if means]
    return Table("agreement", ["arm", *(f"agreement {title}" for title in means)], rows)


def table_by_shift(result: StudyResult) -> Table:
    """A row for each of the data's own shifts, of which there may be none."""
    rows = [
        [name, *map(_spread, result.means(f"shifted/{name}").values())] for name in result._metrics_under("shifted/")
    ]
    return Table("shifts", ["shift", *result.arms], rows)


def table_of_geometry(result: StudyResult) -> Table:
    names = {
        "layout_tdi": "layout TDI",
        "jacobian_norm": "Jacobian norm, features",
        "output_jacobian_norm": "Jacobian norm, output",
    }
    means = {title: found for name, title in names.items() if any((found := result.means(name)).values())}
    return Table(
        "geometry", ["arm", *means], [[arm, *(_spread(m[arm]) for m in means.values())] for arm in result.arms]
    )


def clean_cost(result: StudyResult) -> str:
    change = result.clean_change
    if change is None:
        return "The cost on clean data is not known: it needs finished runs of matched and of erm."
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
        meaning = "these seeds neither show a cost nor rule one out"
    return f"On clean data, PMH changed {result.score} by {change.as_change()} against plain training: {meaning}."


def against_baselines(result: StudyResult) -> list[str]:
    """A sentence for each baseline, on the shifted score."""
    sentences = []
    for arm, gain in _gains(result).items():
        if arm in ARMS or result.is_simulated:
            continue
        if gain.count >= FEWEST_SEEDS and gain.high < 0:
            sentence = f"{arm} beats PMH"
        elif gain.count >= FEWEST_SEEDS and gain.high < result.margin:
            sentence = f"{arm} does as well as PMH, to within the margin"
        elif gain.count >= FEWEST_SEEDS and gain.low > 0:
            sentence = f"PMH beats {arm}"
        else:
            sentence = f"These seeds do not tell {arm} and PMH apart"
        sentences.append(sentence + (", and projection costs no training time." if arm == PROJECTION else "."))
    return sentences


def prediction_and_outcome(result: StudyResult) -> str | None:
    """The preflight predicts whether matching works: whether it beats plain training and unmatched directions."""
    if result.preflight is None or result.preflight.status == "not measured":
        return None
    if result.is_simulated:
        return "Without labels from deployment, these runs cannot test it."
    gains = {arm: gain for arm, gain in _gains(result).items() if arm in ("erm", "isotropic", "wrong")}
    settled = {arm: gain for arm, gain in gains.items() if gain.count >= FEWEST_SEEDS}
    if level := [arm for arm, gain in settled.items() if gain.high < result.margin]:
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
        if seeds := [str(run.seed) for run in runs if run.diverged]:
            lines.append(f"{arm} diverged to NaN or infinity on seed {', '.join(seeds)}; the means leave that out.")
        lines += [f"{arm}: {warning}" for warning in dict.fromkeys(w for run in runs for w in run.warnings)]
    for arm in result.arms:
        if (trials := result._trials_of(arm)) and (best := result._rule.best(trials)) is None:
            lines.append(f"{arm}: every trial of the search failed, so it ran as given. {trials[0].problem}")
        elif trials and best is not None and result._rule.excess(best):
            lines.append(f"{arm}: no trial kept within {result.clean_limit:g} of erm's clean score; the nearest ran.")
    if result.settings.get("split") == "val":
        lines.append("These figures are from the validation data.")
    return lines


def _gains(result: StudyResult) -> dict[str, Interval]:
    differences = result.verdicts["score"].differences
    return {arm: difference if result.higher_is_better else -difference for arm, difference in differences.items()}


def _mean(value: Interval | None) -> str:
    return number(value.mean if value else None)


def _spread(value: Interval | None) -> str:
    return value.as_spread() if value else "–"
