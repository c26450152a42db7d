"""A study's figures as a small file, and the manual's tables from those files."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pmh_lightning.audit.claims import published
from pmh_lightning.audit.marks import audit
from pmh_lightning.report.tables import Table, number
from pmh_lightning.study import Run, StudyResult
from pmh_lightning.study.judging.statistics import paired_difference

FOLDER = Path(__file__).with_name("results")
SIZES = {path.stem: path for path in sorted(Path(__file__).with_name("sizes").glob("*.yaml"))}
TRIVIAL = Path(__file__).with_name("trivial.json")
_KEPT = ("score", "higher_is_better", "margin", "drift_margin", "versions", "train_rows", "recipe", "row_errors")
_SHOWN = ("clean", "shifted", "drift")


def write(result: StudyResult, path: Path) -> None:
    def rounded(metrics: dict[str, float | None]) -> dict[str, float | None]:
        return {name: value and float(f"{value:.5g}") for name, value in metrics.items()}

    content = {name: getattr(result, name) for name in _KEPT} | {"folds": result.folds}
    content["runs"] = [
        [r.arm, r.seed, rounded(r.metrics), round(r.seconds), r.diverged, r.warnings] for r in result.runs
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, ensure_ascii=False) + "\n", encoding="utf-8")


def read(path: Path) -> StudyResult:
    content = json.loads(path.read_bytes())
    settings, runs = {"folds": content.pop("folds")}, [Run(*run) for run in content.pop("runs")]
    return StudyResult(settings, fingerprint=[], runs=runs, **content)


def tables(folder: Path = FOLDER) -> Iterator[Table]:
    """For each task a summary and a table by shift, and the audit's table of the claims that these runs bear on."""
    results = {path.stem: read(path) for path in sorted(folder.glob("*.json"))}
    for name in [name for name in results if not name.endswith("_authors")]:
        ours, authors = results[name], results.get(f"{name}_authors")
        if authors and "erm" in authors.arms and authors.values("clean")["erm"] != ours.values("clean")["erm"]:
            # Their recipe ran at another size, so it cannot be compared with these arms.
            yield _of_task(f"{name}_authors", authors, None)
            authors = None
        yield _of_task(name, ours, authors)
        yield _by_shift(name, ours, authors)
    findings = [finding for finding in audit(published(), _with_plain_arms(results)) if finding.ours]
    rows = [[f.task, f.measure, f.published, f.ours, _whose(f.study), f.mark] for f in findings]
    yield Table("audit", ["task", "measure", "published", "ours", "recipe", "mark"], rows, text_columns=6)


def _with_plain_arms(results: dict[str, StudyResult]) -> dict[str, StudyResult]:
    """A study of the authors' recipe that left out plain training borrows the scores of our default's."""
    completed = dict(results)
    for name, ours in results.items():
        if (authors := results.get(f"{name}_authors")) and "erm" not in authors.arms:
            lent = [_scores_alone(run) for run in ours.runs if run.arm == "erm"]
            completed[f"{name}_authors"] = replace(authors, runs=[*authors.runs, *lent])
    return completed


def _whose(study: str | None) -> str:
    return "theirs" if str(study).endswith("_authors") else "our default"


def _arms(ours: StudyResult, authors: StudyResult | None) -> dict[str, tuple[StudyResult, str]]:
    return {arm: (ours, arm) for arm in ours.arms} | ({"the authors' recipe": (authors, "matched")} if authors else {})


def _spread(result: StudyResult, metric: str, arm: str) -> str:
    mean = result.means(metric).get(arm)
    return "diverged" if mean is None else mean.as_spread()


def _by_shift(name: str, ours: StudyResult, authors: StudyResult | None) -> Table:
    arms = _arms(ours, authors)
    rows = [
        [
            metric.removeprefix("shifted/").replace("_", " "),
            *(_spread(result, metric, arm) for result, arm in arms.values()),
        ]
        for metric in ours.runs[0].metrics
        if metric.startswith("shifted/")
    ]
    return Table(f"{name}/shifts", ["shift", *arms], rows)


def _scores_alone(run: Run) -> Run:
    """Without the geometry, which each recipe reads at layers of its own."""
    return replace(run, metrics={name: x for name, x in run.metrics.items() if name.startswith(("clean", "shifted"))})


def _of_task(name: str, ours: StudyResult, authors: StudyResult | None) -> Table:
    def lead(metric: str, result: StudyResult, arm: str) -> str:
        error = ours.row_errors.get(metric, {}).get(f"matched-{arm}")
        found = paired_difference(ours.values(metric)["matched"], result.values(metric)[arm], error, ours.folds)
        return "" if found is None or (result is ours and arm == "matched") else found.as_change()

    rows = []
    for label, (result, arm) in _arms(ours, authors).items():
        clean, shifted, drift = (_spread(result, metric, arm) for metric in _SHOWN)
        leads = (lead(metric, result, arm) for metric in ("clean", "shifted"))
        # Their recipe reads other layers, so its drift is another measure.
        rows.append([label, clean, shifted, drift if result is ours else "", *leads])
    if trivial := json.loads(TRIVIAL.read_bytes()).get(name):
        rows.append([trivial[0], number(trivial[1]), "", "", "", ""])
    score = ours.score.rpartition("/")[2]
    return Table(name, ["arm", f"{score}, clean", "shifted", "drift", "matched minus this: clean", "shifted"], rows)
