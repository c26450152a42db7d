from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from pmh_lightning.bases import shift_names
from pmh_lightning.metrics import TDI


class ShiftTDI(Callback):
    """Logs ``test/shift_tdi/SHIFT``: the TDI between each test sample's features and those of its shifted copy.

    ``GeometryMonitor`` cannot measure this for a changed text, which is no δ that could be added to the embeddings.
    """

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._clean: list[Tensor] = []
        self._metrics = [(shift, TDI().to(pl_module.device)) for shift in shift_names(trainer)]

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        with trainer.precision_plugin.forward_context():
            features = pl_module.backbone(pl_module.encode(batch[0]))
        if dataloader_idx == 0:
            self._clean.append(features.clone())  # a view would keep every token's features
        else:
            self._metrics[dataloader_idx - 1][1].update(self._clean[batch_idx], features)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pl_module.log_dict({f"test/shift_tdi/{shift}": tdi.compute() for shift, tdi in self._metrics}, sync_dist=True)
        self._clean = []
