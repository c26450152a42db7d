from pathlib import Path
from typing import Any

from pmh_tasks.common.folds import OnOneFold
from pmh_tasks.common.graphs import GraphDataModule
from pmh_tasks.proteins import files
from pmh_tasks.proteins.shifts import SHIFTS
from sklearn.model_selection import StratifiedKFold
from sklearn.utils import shuffle
from torch.utils.data import Dataset, Subset

from pmh_lightning.bases import Shifted
from pmh_lightning.errors import PMHError

_FOLDS = 10


class ProteinsData(OnOneFold, GraphDataModule):
    """PROTEINS (Borgwardt et al., 2005) in ten stratified folds: one to test, the next to validate, eight to train.

    Args:
        root: The folder that holds TU Dortmund's files, unpacked or as the archive, or Hugging Face's.
        download: Whether to fetch the data if ``root`` lacks it. By default it is fetched only into the default
            ``root``, so that a mistyped path is reported.
        batch_size: The number of graphs in a batch.
        num_workers: The number of processes that load data. With 0, the main process loads it.
        fold: The fold to test on, from 0 to 9. The folds are the same whatever the run's seed.
    """

    def __init__(
        self,
        root: str = files.PROTEINS.default_root,
        download: bool | None = None,
        batch_size: int = 32,
        num_workers: int = 0,
        fold: int = 0,
    ) -> None:
        super().__init__(batch_size, num_workers)
        self._choose_fold(fold, _FOLDS)
        self.save_hyperparameters(ignore=["root", "download", "num_workers"])
        self._root, self._download = Path(root).expanduser(), download

    def prepare_data(self) -> None:
        files.PROTEINS.prepare(self._root, self._download)

    def setup(self, stage: str) -> None:
        if hasattr(self, "test_set"):
            return
        items: Any = files.read(self._root)
        labels = [int(label) for _, label in items]
        fewest = min(map(labels.count, (0, 1)))
        if fewest < _FOLDS:
            raise PMHError(
                f"`data.root`: a class has {fewest} graphs in {self._root}, and {_FOLDS} folds need {_FOLDS}."
            )
        splits = StratifiedKFold(_FOLDS, shuffle=True, random_state=0).split(labels, labels)
        # The files are sorted by class, and the first few batches alone should hold both.
        folds = [shuffle(fold, random_state=0).tolist() for _, fold in splits]
        test, val, *train = folds[self._fold :] + folds[: self._fold]
        self.train_set = Subset(items, [row for fold in train for row in fold])
        self.val_set, self.test_set = Subset(items, val), Subset(items, test)

    def shifted(self, dataset: Dataset[Any]) -> dict[str, Dataset[Any]]:
        return {name: Shifted(dataset, change) for name, change in SHIFTS.items()}
