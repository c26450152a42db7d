import random
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pmh_tasks.librispeech import files
from torch import Tensor
from torch.utils.data import Dataset

from pmh_lightning.bases import SplitDataModule
from pmh_lightning.errors import PMHError, require_number


class Utterance(NamedTuple):
    audio: Tensor
    text: str
    speaker: int


class LibriSpeechData(SplitDataModule):
    """LibriSpeech (Panayotov et al., 2015). Each ``test-NAME`` or ``dev-NAME`` besides the clean one is a shift.

    A batch holds a list of ``audio``, a list of ``text``, each recording's ``speaker``, and ``labels``. Those are the
    share that each letter has of the text, which is a summary of what is said that has the same size for all
    recordings.

    Args:
        root: The folder that holds the unpacked subsets.
        train: The names of the subsets to train on.
        batch_size: The number of recordings in a batch.
        num_workers: The number of processes that load data. With 0, the main process loads it.
        train_rows: The most recordings to train on, for a reduced run. By default all are used.
        test_rows: The most recordings to score of each other subset, for a reduced run. By default all are used.
    """

    def __init__(
        self,
        root: str = "data/librispeech",
        train: Sequence[str] = ("train-clean-100",),
        batch_size: int = 16,
        num_workers: int = 0,
        train_rows: int | None = None,
        test_rows: int | None = None,
    ) -> None:
        super().__init__(batch_size, num_workers)
        for name, rows in (("train_rows", train_rows), ("test_rows", test_rows)):
            if rows is not None:
                require_number(name, rows, positive=True)
        if not train:
            raise PMHError("`data.train`: it is empty. Name a subset, such as train-clean-100.")
        self.save_hyperparameters(ignore=["root", "num_workers"])
        self._root, self._train = Path(root).expanduser(), [train] if isinstance(train, str) else train
        self._train_rows, self._test_rows = train_rows, test_rows

    def setup(self, stage: str) -> None:
        """Testing needs no training subset, which is by far the largest download."""
        if stage == "fit":
            self.train_set = self._read(self._train, self._train_rows)
        if stage in ("fit", "validate"):
            self.val_set = self._read(["dev-clean"], self._test_rows)
        else:
            self.test_set = self._read(["test-clean"], self._test_rows)

    def shifted(self, dataset: Dataset[Any]) -> dict[str, Dataset[Any]]:
        split = "dev" if dataset is getattr(self, "val_set", None) else "test"
        conditions = files.conditions(self._root, split)
        if not conditions:
            raise files.LAYOUT.missing(self._root, f"{split}-other")
        return {name: self._read([f"{split}-{name}"], self._test_rows) for name in conditions}

    @staticmethod
    def collate(items: list[Any]) -> Any:
        audio, texts, speakers = map(list, zip(*items, strict=True))
        letters = torch.tensor([[text.lower().count(letter) for letter in string.ascii_lowercase] for text in texts])
        shares = letters / letters.sum(dim=1, keepdim=True).clamp_min(1)
        return {"audio": audio, "text": texts, "speaker": torch.tensor(speakers), "labels": shares}

    def _read(self, subsets: Sequence[str], rows: int | None) -> Dataset[Utterance]:
        recordings = [recording for name in subsets for recording in files.read_subset(self._root, name)]
        if rows is not None and rows < len(recordings):
            recordings = random.Random(0).sample(recordings, rows)
        return _Utterances(recordings)


class _Utterances(Dataset[Utterance]):
    def __init__(self, recordings: list[files.Recording]) -> None:
        self._recordings = recordings
        self._speakers = {name: index for index, name in enumerate(sorted({row.speaker for row in recordings}))}

    def __len__(self) -> int:
        return len(self._recordings)

    def __getitem__(self, index: int) -> Utterance:
        path, text, speaker = self._recordings[index]
        return Utterance(files.read_audio(path), text, self._speakers[speaker])
