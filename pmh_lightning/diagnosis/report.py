"""A diagnosis in words, tables and figures."""

import statistics
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from rich.console import Console
from rich.text import Text

from pmh_lightning.diagnosis.result import ATTACKS, Diagnosis, Measurement
from pmh_lightning.report import figures
from pmh_lightning.report.page import Card, Page, Plot, Section
from pmh_lightning.report.tables import Table, number

_GEOMETRY = {
    "layout_tdi": "layout TDI",
    "jacobian_norm": "Jacobian norm",
    "jacobian_anisotropy": "anisotropy",
    "path_length_ratio": "path-length ratio",
}
_SCORES = {"score": "", "balanced_accuracy": ", balanced accuracy", "auc": ", AUC"}
#: Standard errors to each side of a 95% interval.
_ERRORS = 1.96


def page_of(result: Diagnosis) -> Page:
    summary = Section(
        "",
        [_card(result, model) for model in result.models],
        tables=[_summary(result)],
        notes=[_method(result), *result.notes],
    )
    sections = [summary, *_robustness(result), *_by_layer(result), *_geometry(result)]
    subject = result.models[0] if len(result.models) == 1 else "each model"
    return Page(f"Where is {subject} fragile?", sections, result.settings)


def print_summary(result: Diagnosis, console: Console) -> None:
    console.print(_summary(result).for_terminal())
    for model in result.models:
        card = _card(result, model)
        console.print(Text(f"{card.label}: {card.headline}.", "bold"), card.text)
    for note in result.notes:
        console.print(note)


def _card(result: Diagnosis, model: str) -> Card:
    scored, sentences = result.find(model=model, measure="score"), []
    pick = min if result.higher_is_better else max
    clean = result.value(model=model, measure="score", test="clean")
    natural = [m for m in scored if m.test not in ("clean", *ATTACKS)]
    headline = "No score under shift"
    if natural and clean is not None:
        worst = pick(natural, key=lambda m: m.value)
        is_harmed = pick(clean, worst.value) != clean
        headline = f"Weakest under {_test_name(worst)}" if is_harmed else "No noise or corruption lowered the score"
        sentences += [
            f"{result.score} goes from {number(clean)} to {number(worst.value)} at {_level(result, worst)}."
        ] * is_harmed
    attacked = [m for m in scored if m.test in ATTACKS]
    if attacked:
        worst = pick(attacked, key=lambda m: m.value)
        sentences.append(f"{worst.test.upper()} takes it to {number(worst.value)} at {_level(result, worst)}.")
    drifts = result.find(model=model, measure="drift", level=_middle_noise(result))
    if drifts:
        drifts = drifts[: 1 + next((i for i, m in enumerate(drifts) if m.layer == result.features[model]), len(drifts))]
        rises = [b - a for a, b in pairwise([0.0, *(m.value for m in drifts)])]
        steepest = drifts[rises.index(max(rises))]
        sentences.append(
            f"At {_level(result, steepest)} the features drift by {number(drifts[-1].value)}, "
            f"and drift rises most at '{steepest.layer}'."
        )
    return Card(model, headline, " ".join(sentences))


def _summary(result: Diagnosis) -> Table:
    """A row for each test, and a column for each model."""
    rows = []
    for test in dict.fromkeys(m.test for m in result.find(measure="score")):
        found = result.find(test=test, measure="score")
        if test.startswith("corruption/"):
            means = {model: [m.value for m in found if m.model == model] for model in result.models}
            cells = (_spread(result, statistics.fmean(v) if v else None, model, test, 0) for model, v in means.items())
            rows.append([f"{_test_name(found[0])}, mean of 5 severities", *cells])
            continue
        for first in {m.level: m for m in found}.values():
            name = _test_name(first) + (f", {_level(result, first)}" if first.level else "")
            for measure, suffix in _SCORES.items() if test == "clean" else [("score", "")]:
                values = {
                    m: result.value(model=m, test=test, level=first.level, measure=measure) for m in result.models
                }
                if not suffix:
                    rows.append([name, *(_spread(result, v, model, test, first.level) for model, v in values.items())])
                elif any(value is not None for value in values.values()):
                    rows.append([name + suffix, *map(number, values.values())])
    for sigma in result.settings["noise"] if result.score is None else ():
        drifts = (
            result.value(model=model, layer=layer, level=sigma, measure="drift")
            for model, layer in result.features.items()
        )
        rows.append([f"noise, σ = {sigma:g}", *map(number, drifts)])
    return Table("summary", [result.score or "drift", *result.models], rows)


def _robustness(result: Diagnosis) -> Iterator[Section]:
    plots = []
    for test in dict.fromkeys(m.test for m in result.find(measure="score") if m.test != "clean"):
        found = result.find(test=test, measure="score")
        levels = [0, *dict.fromkeys(m.level for m in found)]
        series = {
            model: [
                _scored_point(result, model=model, test=test if level else "clean", level=level) for level in levels
            ]
            for model in result.models
        }
        axis = {"noise": "noise, σ", "fgsm": "FGSM, radius", "pgd": "PGD, radius"}.get(
            test, f"{_test_name(found[0])}, severity"
        )
        steps = [_radius(result, level) if test in ATTACKS else f"{level:g}" for level in levels]
        plots.append(Plot(test, f"{result.score} under {axis}", figures.curves(series, steps, axis, str(result.score))))
    corrupted = [plot for plot in plots if plot.name.startswith("corruption/")]
    others = [plot for plot in plots if plot not in corrupted]
    if others:
        yield Section("Noise and attacks", plots=others)
    if corrupted:
        limits = [limit for plot in corrupted for limit in plot.figure.axes[0].get_ylim()]
        for plot in corrupted:  # on one scale, so that a small fall does not look like a large one
            plot.figure.axes[0].set_ylim(min(limits), max(limits))
        yield Section("Corruptions", plots=corrupted)


def _by_layer(result: Diagnosis) -> Iterator[Section]:
    sigma, plots = _middle_noise(result), []
    shown = {
        "drift_by_layer": ("drift", sigma, f"drift at σ = {sigma:g}"),
        "cka_by_layer": ("cka", sigma, f"CKA with clean, at σ = {sigma:g}"),
        "probe_by_layer": ("probe", 0, "linear probe, clean"),
        "noisy_probe_by_layer": ("probe", sigma or None, f"linear probe at σ = {sigma:g}"),
    }
    for name, (measure, level, label) in shown.items():
        layers = list(dict.fromkeys(str(m.layer) for m in result.find(measure=measure, level=level)))
        if layers:
            series = {
                model: [
                    _point(result.value(model=model, layer=layer, level=level, measure=measure)) for layer in layers
                ]
                for model in result.models
            }
            plots.append(Plot(name, f"By layer: {label}", figures.curves(series, layers, "", label)))
    note = (
        "Drift is how far a layer's normalised features move, from 0 to 2. CKA, the centred kernel alignment, is 1 if "
        "they keep their arrangement. A probe is a linear model that is fitted to the clean features of half the "
        "samples and scored on the others, by accuracy or R²."
    )
    if plots:
        yield Section("Layer by layer", plots=plots, notes=[note])


def _geometry(result: Diagnosis) -> Iterator[Section]:
    def of_features(model: str, measure: str) -> float | None:
        return result.value(model=model, layer=result.features[model], measure=measure)

    values = {title: [of_features(model, measure) for model in result.models] for measure, title in _GEOMETRY.items()}
    values["saliency stability"] = [result.value(model=model, measure="saliency_stability") for model in result.models]
    rows = [[title, *map(number, row)] for title, row in values.items() if any(value is not None for value in row)]
    pairs = zip(result.models, values["Jacobian norm"], values["layout TDI"], strict=True)
    points = {model: [(norm, tdi)] for model, norm, tdi in pairs if norm is not None and tdi is not None}
    plots = []
    if len(points) > 1:
        label = "TDI against the Jacobian's norm"
        plots.append(
            Plot(
                "tdi_against_jacobian_norm", label, figures.scatter(points, "the features' Jacobian norm", "layout TDI")
            )
        )
    note = (
        "Layout TDI is the spread within a class over the distance between classes, on clean data. The other measures "
        "use the first 32 samples, and the last two use the middle noise level."
    )
    if rows:
        yield Section(
            "The features' geometry",
            tables=[Table("geometry", ["measure", *result.models], rows)],
            plots=plots,
            notes=[note],
        )


def _method(result: Diagnosis) -> str:
    units = "pixels from 0 to 1" if result.settings["in_pixels"] else "the encoder's input"
    spread = " ± and the bands are 95% intervals over the choice of samples." * bool(result.find(measure="score_error"))
    return f"Measured once, on {result.settings['rows']:,} samples.{spread} σ and radii are in the units of {units}."


def _middle_noise(result: Diagnosis) -> float:
    levels = result.settings["noise"]
    return levels[len(levels) // 2] if levels else 0.0


def _point(value: float | None) -> figures.Point | None:
    return None if value is None else (value, 0.0)


def _scored_point(result: Diagnosis, **wanted: Any) -> figures.Point | None:
    score, error = (result.value(measure=measure, **wanted) for measure in ("score", "score_error"))
    return None if score is None else (score, _ERRORS * (error or 0.0))


def _spread(result: Diagnosis, score: float | None, model: str, test: str, level: float) -> str:
    error = result.value(model=model, test=test, level=level, measure="score_error")
    return number(score) + ("" if score is None or error is None else f" ± {number(_ERRORS * error)}")


def _test_name(measurement: Measurement) -> str:
    name = measurement.test.removeprefix("corruption/")
    return name.upper() if name in (*ATTACKS, "jpeg") else name


def _level(result: Diagnosis, measurement: Measurement) -> str:
    if measurement.test in ATTACKS:
        return f"radius {_radius(result, measurement.level)}"
    return f"σ = {measurement.level:g}" if measurement.test == "noise" else f"severity {measurement.level:g}"


def _radius(result: Diagnosis, radius: float) -> str:
    return f"{radius * 255:.3g}/255" if result.settings["in_pixels"] and radius else f"{radius:g}"
