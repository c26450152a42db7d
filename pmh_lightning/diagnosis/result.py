"""A diagnosis's measurements, ``diagnosis.json`` and ``diagnosis.csv``."""

import csv
import io
from dataclasses import asdict, astuple, dataclass, field, fields
from pathlib import Path
from typing import Any

from pmh_lightning._core.stored import read_json, write_json, write_whole

FILE_NAME = "diagnosis.json"
ATTACKS = ("fgsm", "pgd")
_FORMAT = 1
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Measurement:
    """One value.

    Attributes:
        model: The name of the model or checkpoint.
        test: ``"clean"``, ``"noise"``, ``"fgsm"``, ``"pgd"``, or ``"corruption/NAME"``.
        level: The noise's σ, the attack's radius or the corruption's severity; 0 for clean data.
        layer: Where it was measured; None for the score.
        measure: Such as ``"score"``, ``"drift"`` or ``"probe"``. ``"score_error"`` is the score's standard error
            over the test rows; at a corruption's level 0, it is that of the mean over the severities.
    """

    model: str
    test: str
    level: float
    layer: str | None
    measure: str
    value: float


@dataclass
class Diagnosis:
    """What ``diagnose`` returns, and what its folder holds.

    Attributes:
        score: The score's name, or None if there was none to measure.
        features: By model, the layer that is φ.
        notes: What was left out, and why.
    """

    score: str | None
    higher_is_better: bool
    settings: dict[str, Any]
    features: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)

    @property
    def models(self) -> list[str]:
        return list(self.features)

    def find(self, **wanted: Any) -> list[Measurement]:
        """The measurements whose attributes have these values."""
        return [m for m in self.measurements if all(getattr(m, name) == value for name, value in wanted.items())]

    def value(self, **wanted: Any) -> float | None:
        """That of the first of them, if there is one."""
        return next((measurement.value for measurement in self.find(**wanted)), None)

    def save(self, folder: str | Path) -> None:
        """Write ``diagnosis.json``, and the measurements as ``diagnosis.csv``."""
        path = Path(folder, FILE_NAME).expanduser()
        write_json(path, {"format": _FORMAT, **asdict(self)})
        rows = [[_as_text(cell) for cell in astuple(measurement)] for measurement in self.measurements]
        csv.writer(text := io.StringIO()).writerows([[column.name for column in fields(Measurement)], *rows])
        write_whole(path.with_suffix(".csv"), text.getvalue().encode("utf-8-sig"))

    @classmethod
    def load(cls, folder: str | Path) -> "Diagnosis":
        """Read the ``diagnosis.json`` in ``folder``."""

        def build(content: dict[str, Any]) -> "Diagnosis":
            stored = {name: content[name] for name in cls.__dataclass_fields__}
            stored["measurements"] = [Measurement(**measurement) for measurement in content["measurements"]]
            return cls(**stored)

        return read_json(Path(folder, FILE_NAME).expanduser(), _FORMAT, "a diagnosis", build)


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a name that starts as a formula does."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
