"""What a study keeps of a user's own data: the frozen preprocessing for an export, and the shift for the report."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pmh_lightning._storage.files import read_json, write_json
from pmh_lightning._storage.migrations.data import CARD_FORMAT, todays_card
from pmh_lightning.domains.data import TwoDomains
from pmh_lightning.domains.network import SizedByData

FILE_NAME = "data_card.json"


@dataclass(frozen=True)
class DataCard:
    """``classes`` is None for a quantity. Only the ``network`` of its kind of data can stand alone."""

    inputs: dict[str, Any]
    classes: list[str] | None
    shift: dict[str, Any]
    has_own_network: bool

    @staticmethod
    def of(data: TwoDomains, module: object) -> "DataCard":
        data.prepare("fit")
        inputs = data.reading.inputs()
        return DataCard(inputs, data.classes, data.shift(), type(module) is _network_of(inputs["kind"]))

    @property
    def network(self) -> type[SizedByData]:
        return _network_of(self.inputs["kind"])

    def save(self, folder: Path) -> None:
        write_json(folder / FILE_NAME, {"format": CARD_FORMAT, **asdict(self)})

    @staticmethod
    def load(folder: Path) -> "DataCard | None":
        def build(stored: dict[str, Any]) -> DataCard:
            content = todays_card(stored)
            return DataCard(**{name: content[name] for name in DataCard.__dataclass_fields__})

        if not (folder / FILE_NAME).exists():
            return None
        advice = "Run the study's command again, which writes it anew and trains nothing twice."
        return read_json(folder / FILE_NAME, CARD_FORMAT, "a study's description of its data", build, advice)


def _network_of(kind: str) -> type[SizedByData]:
    """They are imported here, since that of images needs an extra."""
    if kind == "table":
        from pmh_lightning.domains.tables.network import TableMLP

        return TableMLP
    from pmh_lightning.domains.images.network import ImageClassifier

    return ImageClassifier
