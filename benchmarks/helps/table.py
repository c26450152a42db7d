"""The map, from the studies that a folder holds."""

from pathlib import Path

from benchmarks.helps.problems import PROBLEMS
from pmh_lightning.report.tables import Table
from pmh_lightning.study import StudyResult
from pmh_lightning.study.judging.statistics import Interval, interval, paired_difference

#: A row's title, the condition whose study holds it, and the metric.
_ROWS = (
    ("the usual case", "usual", "shifted/shift"),
    ("a further shift", "usual", "shifted/further"),
    ("few labels", "few_labels", "shifted/shift"),
    ("and unlabelled rows", "unlabelled", "shifted/shift"),
    ("a brief fine-tune", "fine_tuned", "shifted/shift"),
    ("retrieval", "reused", "shifted/retrieval"),
    ("a new head", "reused", "shifted/new_head"),
)
_ARMS = ("erm", "augment", "projection", "matched")
_MARGIN = 0.01


def table(folder: Path) -> Table:
    rows = []
    for title, condition, metric in _ROWS:
        for name in PROBLEMS:
            if (shifted := _values(folder / name, condition, metric)) is None:
                continue
            clean = _values(folder / name, condition, "clean") or {}
            means = [f"{100 * mean.mean:.1f}" for arm in _ARMS if (mean := interval(list(shifted[arm].values())))]
            gains = [paired_difference(shifted["matched"], shifted[arm]) for arm in ("augment", "projection")]
            cost = paired_difference(clean["matched"], clean["erm"])
            rows.append([title, name, *means, *(f"{_outcome(g)} {_points(g)}" for g in gains if g), _points(cost)])
    header = ["plain", "augment", "projection", "PMH", "PMH − augment", "PMH − projection", "clean, PMH − plain"]
    return Table("map", ["condition", "data", *header], rows, text_columns=2)


def _values(folder: Path, condition: str, metric: str) -> dict[str, dict[int, float]] | None:
    if not (folder / condition / "report.html").exists():
        return None
    shared = _values(folder, "few_labels", metric) if condition == "unlabelled" else {}
    return None if shared is None else shared | StudyResult.load(folder / condition).values(metric)


def _outcome(gain: Interval) -> str:
    """A tie rules out a difference of the margin either way."""
    if gain.low > -_MARGIN and gain.high < _MARGIN:
        return "tie"
    return "win" if gain.low > 0 else "loss" if gain.high < 0 else "open"


def _points(change: Interval | None) -> str:
    return f"{100 * change.mean:+.1f} ± {100 * change.half_width:.1f}".replace("-", "−") if change else "–"
