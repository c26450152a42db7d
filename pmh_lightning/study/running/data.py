"""What a study's data factory may return."""

from typing import Any

from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from pmh_lightning.errors import PMHError

Data = LightningDataModule | tuple[DataLoader[Any], ...] | None

_VALID_DATA = "Return a LightningDataModule, or loaders as (train, test) or (train, val, test)."


def loaders_for(data: Data, stage: str) -> dict[str, Any]:
    if not isinstance(data, tuple | list):
        if data is not None and not hasattr(data, "prepare_data"):
            raise PMHError(f"`data`: the factory returned {type(data).__name__}. {_VALID_DATA}")
        return {"datamodule": data}
    if len(data) not in (2, 3):
        raise PMHError(f"`data`: the factory returned {len(data)} loaders. {_VALID_DATA}")
    if stage == "predict":
        raise PMHError(
            "`agreement`: the deployment's samples must come from a `predict_dataloader`, so `data` must return a "
            "LightningDataModule."
        )
    train, *val, test = data
    if stage == "fit":
        return {"train_dataloaders": train, "val_dataloaders": val[0] if val else None}
    return {"dataloaders": test if stage == "test" else val}
