import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from pmh_tasks.common.subsets import first_rows
from pmh_tasks.sst2 import files
from pmh_tasks.sst2.files import Sentence
from pmh_tasks.sst2.shifts import SHIFTS
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler, Subset

from pmh_lightning.bases import Shifted, SplitDataModule
from pmh_lightning.errors import PMHError

_LONGEST_SHARE = 0.2
_SHARED_WORDS = 5
_TRAINING_POOL, _EVALUATION_POOL = 50, 8  # batches whose samples are sorted by length together
_VAL_SHARE = 0.005


class SST2Data(SplitDataModule):
    """SST-2 (Socher et al., 2013). GLUE withholds the test labels, so its development set is the test set here.

    A batch is a list of sentences and their labels; the model tokenises it. Predictions are of GLUE's test file.

    Args:
        root: The folder that holds GLUE's files, unpacked or as the archive, or Hugging Face's or Kaggle's.
        download: Whether to fetch the data if ``root`` lacks it. By default it is fetched only into the default
            ``root``, so that a mistyped path is reported.
        batch_size: The number of sentences in a batch.
        num_workers: The number of processes that load data. With 0, the main process loads it.
        train_rows: The number of sentences to train on, for a reduced run. By default all are used.
    """

    def __init__(
        self,
        root: str = files.SST2.default_root,
        download: bool | None = None,
        batch_size: int = 32,
        num_workers: int = 0,
        train_rows: int | None = None,
    ) -> None:
        super().__init__(batch_size, num_workers)
        self.save_hyperparameters(ignore=["root", "download", "num_workers"])
        self._root, self._download = Path(root).expanduser(), download
        self._train_rows = train_rows

    def prepare_data(self) -> None:
        files.SST2.prepare(self._root, self._download)

    def setup(self, stage: str) -> None:
        if hasattr(self, "test_set"):
            return
        rows, dev = files.read_labelled(self._root)
        train, val = _split(rows)
        if not train:
            raise PMHError(
                f"`data.root`: no training rows are left in {self._root} beside those for validation. Give more rows."
            )
        train = first_rows("train_rows", self._train_rows, train)
        self._train_lengths = _lengths(train)
        self.train_set = train
        self.val_set, self.test_set = self._for_evaluation(val), self._for_evaluation(dev)

    def shifted(self, dataset: Dataset[Any]) -> dict[str, Dataset[Any]]:
        return {name: Shifted(dataset, change) for name, change in SHIFTS.items()}

    @staticmethod
    def collate(items: list[Any]) -> Any:
        return items, torch.tensor([sentence.label for sentence in items])

    def train_dataloader(self) -> DataLoader[Any]:
        batches = _SimilarLengths(RandomSampler(self._train_lengths), self.batch_size, False, self._train_lengths)
        return DataLoader(
            self.train_set,
            batch_sampler=batches,
            collate_fn=self.collate,
            num_workers=self.num_workers,
            pin_memory=self._pins_memory,
        )

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._loader(files.read_test(self._root))  # type: ignore[arg-type]

    def _for_evaluation(self, rows: Any) -> Dataset[Any]:
        return Subset(rows, _by_length(range(len(rows)), _lengths(rows), _EVALUATION_POOL * self.batch_size))


class _SimilarLengths(BatchSampler):
    """Random batches of sentences of like length. Otherwise two thirds of the tokens would be padding."""

    def __init__(self, sampler: Iterable[int], batch_size: int, drop_last: bool, lengths: Sequence[int]) -> None:
        super().__init__(sampler, batch_size, drop_last)
        self.lengths = lengths

    def __iter__(self) -> Iterator[list[int]]:
        rows = _by_length(list(self.sampler), self.lengths, _TRAINING_POOL * self.batch_size)
        batches = list(BatchSampler(rows, self.batch_size, self.drop_last))
        return (batches[index] for index in torch.randperm(len(batches)).tolist())


def _split(rows: list[Sentence]) -> tuple[list[Sentence], list[Sentence]]:
    """Training rows in a fixed random order, and validation rows.

    The rows are phrases cut from far fewer sentences, so a plain split would validate on text that was trained on.
    Validation takes long rows, as the test set has, and training loses those that share a run of words with them.
    """
    rows = random.Random(0).sample(rows, len(rows))
    shortest = sorted(_lengths(rows))[int((1 - _LONGEST_SHARE) * len(rows))]
    val = [row for row in rows if len(row.text) >= shortest][: max(1, round(_VAL_SHARE * len(rows)))]
    held_out = {run for row in val for run in _runs(row)}
    return [row for row in rows if held_out.isdisjoint(_runs(row))], val


def _runs(row: Sentence) -> Iterator[tuple[str, ...]]:
    words = tuple(row.text.split())
    return (words[start : start + _SHARED_WORDS] for start in range(max(1, len(words) - _SHARED_WORDS + 1)))


def _lengths(rows: list[Sentence]) -> list[int]:
    return [len(row.text) for row in rows]


def _by_length(rows: Sequence[int], lengths: Sequence[int], pool: int) -> list[int]:
    """``rows``, sorted within each stretch of ``pool``."""
    starts = range(0, len(rows), pool)
    return [row for start in starts for row in sorted(rows[start : start + pool], key=lengths.__getitem__)]
