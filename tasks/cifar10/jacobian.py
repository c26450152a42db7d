from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from pmh_lightning.metrics import JacobianNorm


class LogitJacobian(Callback):
    """Logs ``test/jacobian_norm``: the root mean square of ‖J‖_F, from the clean normalised images to the logits.

    It is exact, and takes a backward pass for each class.
    """

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._norm = JacobianNorm().to(pl_module.device)

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if dataloader_idx == 0:
            self._norm.update(pl_module, batch[0])

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pl_module.log("test/jacobian_norm", self._norm.compute(), sync_dist=True)
