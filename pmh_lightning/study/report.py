"""``report.html``: one file that needs no network."""

import base64
import io
from pathlib import Path

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from pmh_lightning.study import plots, summary
from pmh_lightning.study.result import StudyResult

_ARMS = {
    "erm": "plain training, with no perturbation",
    "augment": "sees the same perturbed rows as matched, but has no penalty",
    "matched": "PMH: the penalty, along the nuisance",
    "isotropic": "the penalty, with the same noise energy in all directions",
    "wrong": "the penalty, with the same noise energy in a random subspace",
    "signal": "the penalty, along the directions that carry the label",
    "projection": "no penalty: the nuisance's subspace is removed from the input, in training and in evaluation",
}


def write_report(result: StudyResult, path: Path) -> None:
    verdicts, better = result.verdicts, {True: "higher is better", False: "lower is better"}
    labels = {
        "shifted": f"shifted {result.score} ({better[result.higher_is_better]})",
        "clean": f"clean {result.score} ({better[result.higher_is_better]})",
        "drift": f"drift ({better[False]})",
        "tdi": f"TDI ({better[False]})",
    }
    contrasts = {
        f"matched − arm: {label}": (verdicts[name], higher_is_better)
        for name, label, higher_is_better in (
            ("score", "shifted score", result.higher_is_better),
            ("drift", "drift", False),
        )
        if verdicts[name].differences
    }
    environment = Environment(
        loader=PackageLoader("pmh_lightning", "study"), autoescape=True, undefined=StrictUndefined
    )
    page = environment.get_template("report.html.jinja").render(
        result=result,
        summary=summary,
        arms={arm: _meaning(arm, result) for arm in result.arms},
        spectrum=_embedded(result.preflight.plot()) if result.preflight and result.preflight.spectra else None,
        by_arm={label: _embedded(plots.by_arm(result, metric, label)) for metric, label in labels.items()},
        contrasts={label: _embedded(plots.differences(*contrast, label)) for label, contrast in contrasts.items()},
        settings=yaml.safe_dump({**result.settings, "versions": result.versions}, sort_keys=False, allow_unicode=True),
    )
    path.write_text(page, encoding="utf-8")


def _meaning(arm: str, result: StudyResult) -> str:
    baseline = result.settings.get("baselines", {}).get(arm)
    return _ARMS[arm] if baseline is None else f"the baseline {next(iter(baseline))}"


def _embedded(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
