from pathlib import Path
from typing import Any

import numpy as np
from pmh_tasks.common.graphs import GraphDataModule
from pmh_tasks.common.subsets import first_rows
from pmh_tasks.qm9 import files
from pmh_tasks.qm9.shifts import NOISE_LEVELS, position_noise
from torch.utils.data import Dataset, Subset

from pmh_lightning.bases import Shifted
from pmh_lightning.errors import PMHError, require_number

_TEST, _VAL, _ALL = 10_831, 10_000, 130_831


class QM9Data(GraphDataModule):
    """QM9 (Ramakrishnan et al., 2014), split 110,000 / 10,000 / 10,831, or in those shares if there are fewer.

    Args:
        root: The folder that holds its makers' files or MoleculeNet's, unpacked or as the archive, or PyG's or Hugging
            Face's.
        download: Whether to fetch the data if ``root`` lacks it. By default it is fetched only into the default
            ``root``, so that a mistyped path is reported.
        batch_size: The number of molecules in a batch.
        num_workers: The number of processes that load data. With 0, the main process loads it.
        train_molecules: The number of molecules to train on, for a reduced run. By default all are used.
        noise_levels: The standard deviations of the noise on the atoms' positions, in ångström. Each is one shift.
    """

    def __init__(
        self,
        root: str = files.QM9.default_root,
        download: bool | None = None,
        batch_size: int = 128,
        num_workers: int = 0,
        train_molecules: int | None = None,
        noise_levels: tuple[float, ...] = NOISE_LEVELS,
    ) -> None:
        super().__init__(batch_size, num_workers)
        for sigma in noise_levels:
            require_number("noise_levels", sigma, positive=True)
        self._shifts = position_noise(noise_levels)
        self.save_hyperparameters(ignore=["root", "download", "num_workers"])
        self._root, self._download, self._train_molecules = Path(root).expanduser(), download, train_molecules

    def prepare_data(self) -> None:
        files.QM9.prepare(self._root, self._download)

    def setup(self, stage: str) -> None:
        if hasattr(self, "test_set"):
            return
        molecules = files.read(self._root)
        count = len(molecules)
        if count < 3:
            raise PMHError(f"`data.root`: {self._root} holds {count} molecules, which is too few to split in three.")
        # A place in the order follows from the molecule's number, so a lost molecule does not deal all others anew.
        order = np.random.default_rng(0).random(molecules.numbers.max() + 1)[molecules.numbers].argsort()
        test, val, train = np.split(order, np.cumsum([max(1, round(count * size / _ALL)) for size in (_TEST, _VAL)]))
        train = first_rows("train_molecules", self._train_molecules, train)
        self.train_set, self.val_set, self.test_set = (Subset(molecules, rows.tolist()) for rows in (train, val, test))
        self.train_element_counts, self.train_properties = molecules.element_counts[train], molecules.properties[train]

    def shifted(self, dataset: Dataset[Any]) -> dict[str, Dataset[Any]]:
        return {name: Shifted(dataset, change) for name, change in self._shifts.items()}
