from pathlib import Path

from lightning.pytorch import LightningModule, Trainer

from pmh_lightning._namespaces import EitherCallback
from pmh_lightning._storage.weights import weights_for


class StartingWeights(EitherCallback):
    """Training starts from a file's weights, with a new optimiser and schedule. A run that is resumed keeps its own."""

    def __init__(self, path: str | Path) -> None:
        self._path = Path(path).expanduser()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path is None:  # not in setup, where a module may not have made its layers yet
            pl_module.load_state_dict(weights_for(pl_module, self._path, "start_from"))
