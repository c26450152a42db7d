import random
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pmh_tasks.common.subsets import first_rows
from pmh_tasks.preference import files
from pmh_tasks.preference.pairs import Answer, Pair
from pmh_tasks.preference.styles import STYLES, rewritten
from torch.utils.data import DataLoader, Dataset

from pmh_lightning.bases import Shifted, SplitDataModule
from pmh_lightning.errors import PMHError

_REWRITTEN_PAIRS = 256
_VAL_SHARE = 0.01


class PreferenceData(SplitDataModule):
    """UltraFeedback Binarized (Cui et al., 2023; Tunstall et al., 2023), or any pairs in its columns.

    A batch is a list of answers, first the chosen and then the rejected ones, and their labels, 1 and 0.

    Args:
        root: The folder that holds the training and the test pairs.
        download: Whether to fetch the data if ``root`` lacks it. By default it is fetched only into the default
            ``root``, so that a mistyped path is reported.
        batch_size: The number of pairs in a batch.
        num_workers: The number of processes that load data. With 0, the main process loads it.
        train_rows: The number of pairs to train on, for a reduced run. By default all are used.
        test_rows: The number of pairs to test on, for a reduced run. By default all are used.
    """

    def __init__(
        self,
        root: str = files.ULTRAFEEDBACK.default_root,
        download: bool | None = None,
        batch_size: int = 2,
        num_workers: int = 0,
        train_rows: int | None = None,
        test_rows: int | None = None,
    ) -> None:
        super().__init__(batch_size, num_workers)
        self.save_hyperparameters(ignore=["root", "download", "num_workers"])
        self._root, self._download = Path(root).expanduser(), download
        self._train_rows, self._test_rows = train_rows, test_rows

    def prepare_data(self) -> None:
        files.ULTRAFEEDBACK.prepare(self._root, self._download)

    def read(self) -> tuple[list[Pair], list[Pair]]:
        """The training and the test pairs."""
        return files.read_pairs(self._root, "train"), files.read_pairs(self._root, "test")

    def split(self, pairs: list[Pair]) -> tuple[list[Pair], list[Pair]]:
        """The shuffled training pairs that are trained on, and those that are set aside for validation."""
        held_out = max(1, round(_VAL_SHARE * len(pairs)))
        return pairs[held_out:], pairs[:held_out]

    def setup(self, stage: str) -> None:
        if hasattr(self, "test_set"):
            return
        pairs, test = (random.Random(0).sample(rows, len(rows)) for rows in self.read())
        trained, self.val_set = self.split(pairs)  # type: ignore[assignment]
        if not trained:
            raise PMHError(
                f"`data.root`: no training pairs are left in {self._root} beside those for validation. Give more pairs."
            )
        self.train_set = first_rows("train_rows", self._train_rows, trained)
        self.test_set = first_rows("test_rows", self._test_rows, test)

    def shifted(self, dataset: Dataset[Any]) -> dict[str, Dataset[Any]]:
        return {style: Shifted(dataset, partial(rewritten, style, held_out=True)) for style in STYLES}

    def originals(self) -> DataLoader[Any]:
        """Some training pairs, in a fixed order."""
        return self._loader(self.train_set[:_REWRITTEN_PAIRS])

    def rewrites(self) -> list[DataLoader[Any]]:
        """``originals`` in each style, in other wordings than are scored."""
        pairs = self.originals().dataset
        return [self._loader(Shifted(pairs, partial(rewritten, style, held_out=False))) for style in STYLES]

    @staticmethod
    def collate(items: list[Any]) -> Any:
        answers = [Answer(pair.prompt, getattr(pair, side)) for side in ("chosen", "rejected") for pair in items]
        return answers, torch.tensor([1, 0]).repeat_interleave(len(items))
