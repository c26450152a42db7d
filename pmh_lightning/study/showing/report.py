"""A study's page: the decision first, then what it rests on."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from pmh_lightning._storage.files import side_tensors, write_tensors
from pmh_lightning.domains.card import DataCard
from pmh_lightning.domains.report import shift_section
from pmh_lightning.report import figures
from pmh_lightning.report.page import Card, Page, Plot, Section
from pmh_lightning.report.tables import Table, number
from pmh_lightning.study.result import METRICS, StudyResult
from pmh_lightning.study.showing import plots, summary
from pmh_lightning.study.showing.decision import decision_of

_SAMPLES = "samples.safetensors"
_BETTER = {True: "higher is better", False: "lower is better"}


def page_of(result: StudyResult, folder: Path) -> Page:
    seeds = sorted({run.seed for run in result.runs})
    settings = {**result.settings, "seeds": seeds, "recipe": result.recipe, "versions": result.versions}
    decision, card, chosen = decision_of(result, folder), DataCard.load(folder), result.recommendation
    shares = [] if decision.shares is None else [decision.shares]
    sections = [Section("", decision.cards, tables=shares, notes=[decision.note] if decision.note else [])]
    sections += [] if card is None else [shift_section(card)]
    makers = (_data, _verdict, _arms, _agreement, _contrasts, _search, _preflight, _robustness, _geometry)
    sections += [section for make in makers for section in make(result)]
    sections += [*_samples(result, folder), _runs(result)]
    return Page(f"A study of {result.settings['module']['class']}", sections, settings, chosen.arm if chosen else None)


def keep_samples(samples: dict[str, Tensor], folder: Path) -> None:
    """Beside those of the arms that an earlier call trained."""
    samples = side_tensors(folder / _SAMPLES) | samples
    if samples:
        write_tensors(folder / _SAMPLES, samples)


def _verdict(result: StudyResult) -> Iterator[Section]:
    verdict = result.verdicts["score"]
    card = Card(
        summary.title_of_verdict(result),
        verdict.label.capitalize(),
        verdict.reason,
        "good" if verdict.label == "helps" else "bad" if verdict.label == "hurts" else "neutral",
    )
    text = [summary.clean_cost(result), " ".join(summary.against_baselines(result)), summary.share_of_pmh(result)]
    yield Section("Did PMH help?", [card], [paragraph for paragraph in text if paragraph], notes=summary.notes(result))


def _data(result: StudyResult) -> Iterator[Section]:
    if result.data_notes:
        yield Section("How the data was read", text=result.data_notes)


def _agreement(result: StudyResult) -> Iterator[Section]:
    table = summary.table_of_agreement(result)
    if table.rows:
        note = (
            "The table gives the share of the deployment's samples that get the same class: from one model without "
            "and with the nuisance, from an arm's different seeds, from the arm and plain training on one seed, and "
            "from the arm and each other arm that is not a control. That column is Cohen's κ, which leaves out "
            "what two models would share by chance. For a quantity it gives Lin's concordance. "
            "Agreement is not accuracy: models can agree on a mistake. The last column is the share of the "
            "samples that get an arm's commonest class, which is near 1 if it has collapsed."
        )
        yield Section("Predictions on the deployment's samples", tables=[table], notes=[note])


def _search(result: StudyResult) -> Iterator[Section]:
    table = summary.table_of_choices(result)
    if table.rows:
        figure = plots.trials(result, summary.shifted_in_a_word(result))
        note = (
            "Each mark is one trial. An arm's choice is ringed: its best shifted score among the trials that lose at "
            f"most {result.clean_limit:g} of plain training's clean score, which is the dashed line. The best of "
            "several tries flatters itself, so the verdict rests on test data and other seeds. Each arm chooses its "
            "own `sigma`, so their noise energies differ."
        )
        plot = Plot("trials", "Each trial's clean score against its shifted score", figure)
        yield Section("The search", tables=[table], plots=[plot], notes=[note])


def _arms(result: StudyResult) -> Iterator[Section]:
    metrics = ["clean"] if result.is_simulated else ["shifted", "clean"]
    labels = {metric: f"{metric} {result.score} ({_BETTER[result.higher_is_better]})" for metric in metrics}
    shown = [Plot(f"{m}_by_arm", f"By arm: {label}", plots.by_arm(result, m, label)) for m, label in labels.items()]
    note = f"{summary.intervals(result)} Each tick below an interval is one seed. The scores are {result.score}."
    if not result.is_simulated:
        figure = plots.clean_against_shifted(result)
        shown.append(Plot("clean_against_shifted", "Each run's clean score against its shifted score", figure))
        note += " Where the classes are uneven, balanced accuracy and AUC under the shift stand beside them."
    if result._seedless:
        note += " The clean score is the exported model's on the source, and is low if it corrects for a large shift."
    descriptions = " ".join(f"{arm}: {result._record(arm).description}." for arm in result.arms)
    yield Section("The arms", tables=[summary.table(result)], plots=shown, notes=[note, descriptions])


def _contrasts(result: StudyResult) -> Iterator[Section]:
    score, drift = result.verdicts["score"], result.verdicts["drift"]
    if not score.differences or result.is_simulated:
        return
    drifts = {arm: change.as_change() for arm, change in drift.differences.items()}
    rows = [[arm, change.as_change(), drifts.get(arm, "–")] for arm, change in score.differences.items()]
    shifted = "shifted score"
    shown = (("score", shifted, score, result.higher_is_better), ("drift", "drift", drift, False))
    yield Section(
        "PMH against each arm, seed by seed",
        tables=[Table("differences", ["matched minus", shifted, "drift"], rows)],
        plots=[
            Plot(f"{name}_differences", label, plots.differences(verdict, higher, f"matched − arm: {label}"))
            for name, label, verdict, higher in shown
        ],
        notes=[
            "Arms that share a seed share their initial weights and data order, so the verdict rests on these paired "
            f"differences. Gains in the shaded margin are too small to count: {score.margin:.3g} for the score and "
            f"{drift.margin:.3g} for drift."
        ],
    )


def _preflight(result: StudyResult) -> Iterator[Section]:
    outlook, outcome = result.preflight, summary.prediction_and_outcome(result)
    if outlook is None or outcome is None:
        return
    rows = [[check.name, check.status, check.shown] for check in outlook.checks]
    reasons = outlook.recommendation.removeprefix(outlook.headline)
    yield Section(
        "What the preflight predicted",
        cards=[Card("Before training", outlook.headline, reasons), Card("The outcome", "", outcome)],
        tables=[Table("preflight", ["check", "result", "value"], rows, text_columns=2)],
        plots=[Plot("spectrum", "The estimate's spectrum", outlook.plot())] if outlook.spectra else [],
    )


def _robustness(result: StudyResult) -> Iterator[Section]:
    if result.is_simulated:
        return
    curves = [
        Plot(f"robustness_{name}", f"{result.score} by {name}", f) for name, f in plots.robustness(result).items()
    ]
    by_shift = summary.table_by_shift(result)
    if curves or by_shift.rows:
        yield Section("Robustness", tables=[by_shift] if by_shift.rows else [], plots=curves)


def _geometry(result: StudyResult) -> Iterator[Section]:
    if not any(result.values("drift").values()):
        return
    labels = {name: f"{label} ({_BETTER[False]})" for name, label in (("drift", "drift"), ("tdi", "TDI"))}
    shown = [Plot(f"{m}_by_arm", f"By arm: {label}", plots.by_arm(result, m, label)) for m, label in labels.items()]
    shown += [Plot(name, name.replace("_", " "), figure) for name, figure in plots.geometry(result).items()]
    drift = result.verdicts["drift"]
    text = f"On drift alone, which can fall while the score gets worse: {drift.reason}"
    note = (
        "Drift is how far the normalised features move under the shift, from 0 to 2. TDI, the Trajectory Deviation "
        "Index, is their relative squared movement under faint isotropic noise. Layout TDI is the spread within a "
        "class over the distance between classes. Each mark is one run. The Jacobian's norm and the drift by layer "
        "are from the first batch alone."
    )
    yield Section("Geometry", text=[text], tables=[summary.table_of_geometry(result)], plots=shown, notes=[note])


def _samples(result: StudyResult, folder: Path) -> Iterator[Section]:
    stored = side_tensors(folder / _SAMPLES)
    shown = {
        name: stored[arm]
        for arm in ("erm", *result.arms)
        if arm in stored
        for name in ["clean" if arm == "erm" else arm]
    }
    if "clean" in shown and len(shown) > 1:
        plot = Plot("samples", "Training inputs under each arm's perturbation", figures.samples(shown), is_wide=True)
        note = (
            "This is one draw, at the place where δ is added. Inputs other than images show their first numbers, with "
            "the clean ones in grey."
        )
        yield Section("What each arm trains on", plots=[plot], notes=[note])


def _runs(result: StudyResult) -> Section:
    rows = [
        [run.arm, str(run.seed), *("diverged" if run.diverged else number(run.metrics[name]) for name in METRICS)]
        for run in result.runs
    ]
    header = ["arm", "seed", "clean", summary.shifted_in_a_word(result), "drift", "TDI"]
    return Section("Every run", tables=[Table("runs", header, rows)], is_folded=True)
