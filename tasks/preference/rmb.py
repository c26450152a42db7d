"""RMB's judged answers to train on, and RM-Bench's answers in three styles to score under."""

import json
import random
from collections.abc import Callable, Iterable
from itertools import product
from pathlib import Path
from typing import Any

from pmh_tasks.common.layout import Layout, find
from pmh_tasks.common.subsets import held_out
from pmh_tasks.preference.data import PreferenceData
from pmh_tasks.preference.files import pair_of
from pmh_tasks.preference.pairs import Pair
from torch.utils.data import Dataset

from pmh_lightning.errors import PMHError

LAYOUT = Layout(
    "RMB and RM-Bench",
    "Clone https://github.com/Zhou-Zoey/RMB-Reward-Model-Benchmark and https://github.com/THU-KEG/RM-Bench.",
    """
    RMB_dataset/Pairwise_set/Helpfulness/Chat/Discussion.json  (and the other categories)
    RM-Bench/data/chat_filtered.json                           (and the other domains)
    """,
)
_TEST_SHARE, _VAL_SHARE = 0.2, 0.05
#: RM-Bench writes each answer concisely, in detail, and in detail with Markdown. A difficulty says whether the chosen
#: answer's style is plainer than the rejected one's, the same, or richer.
_DIFFICULTIES = {"hard": -1, "normal": 0, "easy": 1}


class RMBData(PreferenceData):
    """RMB's pairs (Zhou et al., 2025), split by prompt, with RM-Bench (Liu et al., 2025) as the shifted test.

    The shifts ``rm_bench_hard``, ``rm_bench_normal`` and ``rm_bench_easy`` pair a right answer with a wrong one in a
    richer style, in the same style and in a plainer one. It takes the arguments of ``PreferenceData``, but ``root``
    must hold both data sets, which are not fetched. ``test_rows`` also limits each shift.
    """

    def prepare_data(self) -> None:
        self._rm_bench_files()

    def read(self) -> tuple[list[Pair], list[Pair]]:
        files = find(LAYOUT.require(self._root, "Pairwise_set"), "*.json")
        pairs = [pair for pair in _read(sorted(files), _of_rmb) if pair.chosen != pair.rejected]
        if not pairs:
            raise LAYOUT.missing(self._root, "pairs in Pairwise_set")
        return _split_by_prompt(pairs, _TEST_SHARE, "test")

    def split(self, pairs: list[Pair]) -> tuple[list[Pair], list[Pair]]:
        return _split_by_prompt(pairs, _VAL_SHARE, "validation")

    def shifted(self, dataset: Dataset[Any]) -> dict[str, Dataset[Any]]:
        if dataset is not self.test_set:
            return super().shifted(dataset)
        grids, shifts = _read(self._rm_bench_files(), _of_rm_bench), {}
        for name, sign in _DIFFICULTIES.items():
            pairs = [pair for grid in grids for lead, pair in grid if (lead > 0) - (lead < 0) == sign]
            shifts[f"rm_bench_{name}"] = random.Random(0).sample(pairs, len(pairs))[: self._test_rows]
        return shifts  # type: ignore[return-value]

    def _rm_bench_files(self) -> list[Path]:
        folder = LAYOUT.require(self._root, "*_filtered.json").parent
        return sorted(find(folder, "*_filtered.json"))


def _read(files: Iterable[Path], convert: Callable[[Any], Any]) -> list[Any]:
    found: list[Any] = []
    for path in files:
        try:
            found += map(convert, json.loads(path.read_bytes()))
        except (ValueError, LookupError, TypeError) as error:
            raise PMHError(f"{path} is not as it was published ({error!r}). {LAYOUT.source}") from error
    return found


def _of_rmb(row: dict[str, Any]) -> Pair:
    answers = {"chosen": row["chosen"]["answer"], "rejected": row["reject"]["answer"]}
    return pair_of({"prompt": row["conversation_input"], **answers})


def _of_rm_bench(row: dict[str, Any]) -> list[tuple[int, Pair]]:
    """Each pairing of styles, with how many places richer the chosen answer's is."""
    return [
        (first - second, pair_of({"prompt": row["prompt"], "chosen": chosen, "rejected": rejected}))
        for (first, chosen), (second, rejected) in product(enumerate(row["chosen"]), enumerate(row["rejected"]))
    ]


def _split_by_prompt(pairs: list[Pair], share: float, purpose: str) -> tuple[list[Pair], list[Pair]]:
    """Conversations that open alike stay together."""
    numbers: dict[str, int] = {}
    is_held = held_out([numbers.setdefault(pair.prompt[0].content, len(numbers)) for pair in pairs], share, purpose)
    kept, held = ([pair for pair, own in zip(pairs, is_held, strict=True) if own == side] for side in (False, True))
    return kept, held
