import random

from pmh_tasks.preference.data import PreferenceData
from pmh_tasks.preference.pairs import Message, Pair
from pmh_tasks.sst2 import files

_PROMPT = (Message("user", "Praise the film."),)
_WORDS = range(4, 15)


class SentimentPairs(PreferenceData):
    """Generated pairs that a small model can learn on a CPU: a positive review of SST-2 is chosen over a negative one.

    The test pairs come from SST-2's development set. It takes the arguments of ``PreferenceData``, but ``root`` must
    hold SST-2, which is fetched only if ``download`` is true.
    """

    def prepare_data(self) -> None:
        files.SST2.prepare(self._root, bool(self._download))

    def read(self) -> tuple[list[Pair], list[Pair]]:
        train, dev = files.read_labelled(self._root)
        return _paired(train), _paired(dev)


def _paired(rows: list[files.Sentence]) -> list[Pair]:
    short = [row for row in random.Random(0).sample(rows, len(rows)) if len(row.text.split()) in _WORDS]
    positive, negative = ([row.text for row in short if row.label == label] for label in (1, 0))
    return [Pair(_PROMPT, chosen, rejected) for chosen, rejected in zip(positive, negative, strict=False)]
