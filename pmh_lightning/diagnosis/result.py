"""A diagnosis's measurements, ``diagnosis.json`` and ``diagnosis.csv``."""

import csv
import io
from dataclasses import asdict, astuple, dataclass, field, fields
from pathlib import Path
from typing import Any

from pmh_lightning._storage.files import read_json, write_json, write_whole

FILE_NAME = "diagnosis.json"
ATTACKS = ("fgsm", "pgd")
_FORMAT = 1
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Measurement:
    """One value that a diagnosis measured.

    Attributes:
        model: The name of the model or checkpoint.
        test: The condition, which is ``"clean"``, ``"noise"``, ``"fgsm"``, ``"pgd"`` or ``"corruption/NAME"``.
        level: The noise's σ, the attack's radius or the corruption's severity. It is 0 for clean data.
        layer: The layer that was measured, or None for the score.
        measure: The name of the quantity, such as ``"score"``, ``"drift"`` or ``"probe"``. ``"score_error"`` is the
            score's standard error over the test samples. At a corruption's level 0, it is that of the mean over the
            severities.
        value: The number that was measured.
    """

    model: str
    test: str
    level: float
    layer: str | None
    measure: str
    value: float


@dataclass
class Diagnosis:
    """The result of ``diagnose``, which is also what the ``diagnosis.json`` in its folder holds.

    Attributes:
        score: The name of the score, or None if there was none to measure.
        higher_is_better: Whether a higher score is a better one.
        settings: The noise levels, radii, number of samples and versions that the diagnosis ran with.
        features: The name of the layer that was taken as the features, by model.
        notes: The notes on what was left out, and why.
        measurements: All the values that were measured.

    Example:
        >>> measured = [Measurement("net", "noise", 0.1, None, "score", 0.75)]
        >>> Diagnosis("accuracy", True, {}, measurements=measured).value(test="noise", level=0.1)
        0.75
    """

    score: str | None
    higher_is_better: bool
    settings: dict[str, Any]
    features: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)

    @property
    def models(self) -> list[str]:
        """The names of the models or checkpoints that were examined."""
        return list(self.features)

    def find(self, **wanted: Any) -> list[Measurement]:
        """Select measurements by their attributes.

        Args:
            **wanted: The values that attributes of a ``Measurement`` must have, such as ``test="noise"`` and
                ``measure="score"``.

        Returns:
            The measurements that match, in the order in which they were made.
        """
        return [m for m in self.measurements if all(getattr(m, name) == value for name, value in wanted.items())]

    def value(self, **wanted: Any) -> float | None:
        """Look up the value of one measurement.

        Args:
            **wanted: The values that attributes of a ``Measurement`` must have, such as ``test="noise"`` and
                ``measure="score"``.

        Returns:
            The value of the first measurement that matches, or None if none does.
        """
        return next((measurement.value for measurement in self.find(**wanted)), None)

    def save(self, folder: str | Path) -> None:
        """Write the diagnosis to ``diagnosis.json``, and its measurements to ``diagnosis.csv``.

        Args:
            folder: The folder to write the files into.
        """
        path = Path(folder, FILE_NAME).expanduser()
        write_json(path, {"format": _FORMAT, **asdict(self)})
        rows = [[_as_text(cell) for cell in astuple(measurement)] for measurement in self.measurements]
        text = io.StringIO()
        csv.writer(text).writerows([[column.name for column in fields(Measurement)], *rows])
        write_whole(path.with_suffix(".csv"), text.getvalue().encode("utf-8-sig"))

    @classmethod
    def load(cls, folder: str | Path) -> "Diagnosis":
        """Read a diagnosis from its ``diagnosis.json``.

        Args:
            folder: The folder of the diagnosis.

        Returns:
            The diagnosis, with all its measurements.

        Raises:
            PMHError: If the file is missing or damaged, or was written by a newer version.
        """

        def build(content: dict[str, Any]) -> "Diagnosis":
            stored = {name: content[name] for name in cls.__dataclass_fields__}
            stored["measurements"] = [Measurement(**measurement) for measurement in content["measurements"]]
            return cls(**stored)

        return read_json(Path(folder, FILE_NAME).expanduser(), _FORMAT, "a diagnosis", build)


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a name that starts as a formula does."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
