import random
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pmh_tasks.poj104 import files, shifts
from pmh_tasks.poj104.identifiers import Program, parsed
from torch.utils.data import Dataset

from pmh_lightning.bases import Shifted, SplitDataModule
from pmh_lightning.errors import PMHError, require_number

_PARTS = 5  # one for testing, one for validation, and three for training
_PROGRAMS_READ_FOR_TOKENS = 4096


class ProgramData(SplitDataModule):
    """POJ-104 (Mou et al., 2016), or any programs in a folder for each class. Each class is split 3 : 1 : 1.

    A batch is a list of programs and their labels; the model tokenises it.

    Args:
        root: The folder that holds ``ProgramData``, or the classes' folders.
        batch_size: The number of programs in a batch.
        num_workers: The number of processes that load data. With 0, the main process loads it.
        per_class: The most programs to take of each class, for a reduced run. By default all are used.
    """

    def __init__(
        self, root: str = "data/poj104", batch_size: int = 32, num_workers: int = 0, per_class: int | None = None
    ) -> None:
        super().__init__(batch_size, num_workers)
        if per_class is not None:
            require_number("per_class", per_class, positive=True)
        self.save_hyperparameters(ignore=["root", "num_workers"])
        self._root, self._per_class = Path(root).expanduser(), per_class

    def read(self) -> files.Sources:
        return files.read_sources(self._root)

    def setup(self, stage: str) -> None:
        if hasattr(self, "test_set"):
            return
        sources = self.read()
        self.classes = sorted(sources, key=lambda name: (len(name), name))
        train: list[Program] = []
        val: list[Program] = []
        test: list[Program] = []
        for label, name in enumerate(self.classes):
            # A copy that differs in layout alone must not be on both sides of the split.
            distinct = list({"".join(row[0].split()): row for row in sources[name] if row[0].strip()}.values())
            kept = random.Random(0).sample(distinct, len(distinct))[: self._per_class]
            if len(kept) < _PARTS:
                raise PMHError(f"`data`: class {name!r} has {len(kept)} distinct programs, but a split needs {_PARTS}.")
            for index, (text, syntax) in enumerate(kept):
                (test, val, train)[min(index % _PARTS, 2)].append(parsed(text, label, syntax))
        self._training_programs = random.Random(0).sample(train, len(train))
        self.train_set = self._training_programs  # type: ignore[assignment]
        self.val_set, self.test_set = (random.Random(0).sample(rows, len(rows)) for rows in (val, test))  # type: ignore[assignment]

    def shifted(self, dataset: Dataset[Any]) -> dict[str, Dataset[Any]]:
        names = [name for program in self._training_programs for name in program.names]
        changes: dict[str, Any] = {"numbered": shifts.numbered, "swapped": partial(shifts.swapped, names)}
        return {name: Shifted(dataset, change) for name, change in changes.items()}

    def identifier_tokens(self) -> list[int]:
        """The ids, in the model's vocabulary, of the tokens that are mostly found inside identifiers."""
        assert self.trainer is not None
        tokenizer: Any = self.trainer.lightning_module.tokenizer
        balance: Counter[int] = Counter()
        for program in self._training_programs[:_PROGRAMS_READ_FOR_TOKENS]:
            inside = {position for start, end in program.spans for position in range(start, end)}
            tokens = tokenizer(program.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            for token, (_, end) in zip(tokens["input_ids"], tokens["offset_mapping"], strict=True):
                balance[token] += 1 if end - 1 in inside else -1
        return sorted(token for token, count in balance.items() if count > 0)

    @staticmethod
    def collate(items: list[Any]) -> Any:
        return items, torch.tensor([program.label for program in items])
