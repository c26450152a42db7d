"""What a study keeps of a user's own data: the frozen preprocessing for an export, and the shift for the report."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pmh_lightning._storage.files import read_json, write_json

FILE_NAME = "data_card.json"
_FORMAT = 1


@dataclass(frozen=True)
class DataCard:
    """``classes`` is None for a quantity, and ``network`` is the path of the module's class."""

    inputs: dict[str, Any]
    classes: list[str] | None
    shift: dict[str, Any]
    network: str

    @staticmethod
    def of(data: Any, module: type) -> "DataCard | None":
        """None unless the DataModule can describe itself, as those of tables and folders do."""
        if not hasattr(data, "data_card"):
            return None
        return DataCard(**data.data_card(), network=f"{module.__module__}.{module.__qualname__}")

    def save(self, folder: Path) -> None:
        write_json(folder / FILE_NAME, {"format": _FORMAT, **asdict(self)})

    @staticmethod
    def load(folder: Path) -> "DataCard | None":
        if not (folder / FILE_NAME).exists():
            return None
        return read_json(
            folder / FILE_NAME,
            _FORMAT,
            "a study's description of its data",
            lambda content: DataCard(**{name: content[name] for name in DataCard.__dataclass_fields__}),
            "Run the study's command again, which writes it anew and trains nothing twice.",
        )
