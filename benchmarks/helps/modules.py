"""A problem's rows as a DataModule, and the two ways in which its features are scored."""

from typing import Any

import torch
from pmh_tasks.common.classifier import Classifier
from pmh_tasks.common.splits import SplitDataModule
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import label_ranking_average_precision_score as mean_average_precision
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

from benchmarks.helps.problems import Network, Problem, Rows

_ROWS_SCORED_AT_ONCE = 2000


class ProblemData(SplitDataModule):
    def __init__(self, problem: Problem, unlabelled: Tensor | None = None) -> None:
        super().__init__(batch_size=64)
        self._problem, self.pool = problem, problem.pool
        self.unlabelled = None if unlabelled is None else TensorDataset(unlabelled)
        self.train_set, self.val_set, self.test_set = (
            TensorDataset(*rows) for rows in (problem.train, problem.val["clean"], problem.test["clean"])
        )

    def shifted(self, dataset: Dataset[Any]) -> dict[str, Dataset[Any]]:
        by_shift = self._problem.test if dataset is self.test_set else self._problem.val
        return {name: TensorDataset(*rows) for name, rows in by_shift.items() if name != "clean"}

    def _loader(self, dataset: Dataset[Any], shuffle: bool = False, drop_last: bool = False) -> DataLoader[Any]:
        return DataLoader(dataset, self.batch_size if shuffle else _ROWS_SCORED_AT_ONCE, shuffle)


class Plain(Classifier):
    def __init__(self, network: Network, classes: int = 10) -> None:
        super().__init__(network.make(), network.features, classes)
        self._network = network

    def configure_optimizers(self) -> Any:
        network = self._network
        optimizer = torch.optim.AdamW(self.parameters(), network.learning_rate, weight_decay=network.weight_decay)
        if not network.anneals:
            return optimizer
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Reused(Plain):
    """Its features are scored on classes that it was not trained on, against a clean ``gallery`` of them."""

    def __init__(self, network: Network, classes: int, gallery: Rows) -> None:
        super().__init__(network, classes)
        self._gallery = gallery

    def on_validation_epoch_start(self) -> None:
        """Each loader is one batch, which is scored in its step."""

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        (x, y), (gallery_x, gallery_y) = batch, self._gallery
        # In float32 the head's fit depends on the CPU's BLAS kernel.
        queries, gallery = (F.normalize(self.backbone(rows.to(x))).cpu().double() for rows in (x, gallery_x))
        head = LogisticRegression(C=100, max_iter=1000).fit(gallery.numpy(), gallery_y.numpy())
        scores = {
            "retrieval": mean_average_precision((y.cpu()[:, None] == gallery_y).numpy(), (queries @ gallery.T).numpy()),
            "new_head": head.score(queries.numpy(), y.cpu().numpy()),
        }
        name = f"{'test' if self.trainer.testing else 'val'}/score"
        shifted = {f"{name}/{use}": value for use, value in scores.items()}
        self.log_dict(shifted if dataloader_idx else {name: sum(scores.values()) / 2}, add_dataloader_idx=False)

    on_validation_epoch_end = on_test_epoch_start = on_test_epoch_end = on_validation_epoch_start
    test_step = validation_step
