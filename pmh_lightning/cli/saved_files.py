"""The config that a command saves. Unless a logger has a folder, it goes among the user's own."""

from pathlib import Path

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import SaveConfigCallback

from pmh_lightning._storage.sparing import write_sparing


class SaveConfigSparing(SaveConfigCallback):
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._folder = Path(trainer.log_dir or ".")  # every rank must ask for it
        self.save_to_log_dir = self._folder != Path(trainer.default_root_dir)  # a logger's own folder may be remote
        super().setup(trainer, pl_module, stage)

    def save_config(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not self.save_to_log_dir:
            write_sparing(self._folder / self.config_filename, self.parser.dump(self.config, skip_none=False).encode())
