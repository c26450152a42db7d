"""Five public data sets as a network takes them, the pairs of their domains, and each pair's splits."""

import io
import wave
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import v2
from transformers import AutoTokenizer
from transformers.audio_utils import mel_filter_bank

from benchmarks.data_sets import DomainPair
from benchmarks.shifts.data import files_in, reviews_of
from benchmarks.tasks.copies import as_recorded
from pmh_lightning._storage.files import write_whole

#: The inputs and their classes, which count from 0.
Domain = tuple[Tensor, Tensor]

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_MOST_SAMPLES, _PACS_SIDE, _DIGIT_SIDE, _TOKENS, _MEL_BANDS = 2000, 64, 20, 64, 32
#: The commonest class of a skewed deployment has this many times the samples of the rarest, as for the tables.
_SKEW = 19
REGIMES = ("even", "skewed")


@dataclass(frozen=True)
class Case:
    """``sample`` is given without its labels. Each of the ``scored``, which no method sees, counts by its weight."""

    source: Domain
    sample: Domain
    scored: Domain
    weights: Tensor

    @property
    def classes(self) -> int:
        return int(self.source[1].max()) + 1


class Pair(DomainPair):
    def case(self, data: Path, cache: Path, *, is_skewed: bool) -> Case:
        """The first half of each class is the sample, so windows and takes that follow each other stay together."""
        source, (x, y) = (self._domain(name, data, cache) for name in (self.source, self.deployment))
        counts = y.bincount()
        place = F.one_hot(y).cumsum(dim=0).gather(1, y[:, None])[:, 0]
        given, is_scored = counts // 2, place > counts[y] // 2 + 1  # HAR's next window overlaps the last that is given
        weights = torch.ones(len(counts))
        if is_skewed:
            random = np.random.default_rng(zlib.crc32(self.name.encode()))
            shares = torch.tensor(random.permutation(np.geomspace(1, 1 / _SKEW, len(counts))), dtype=torch.float32)
            given, weights = (shares * (given / shares).min()).round(), shares / y[is_scored].bincount()
        is_given = place <= given[y]
        return Case(source, (x[is_given], y[is_given]), (x[is_scored], y[is_scored]), weights[y[is_scored]])

    def _domain(self, name: str, data: Path, cache: Path) -> Domain:
        if not (file := cache / f"{self.data_set}-{name}.safetensors").exists():
            x, y = _READERS[self.data_set](data, name)
            cache.mkdir(parents=True, exist_ok=True)
            write_whole(file, save({"x": x.contiguous(), "y": y.long()}))
        stored = load_file(file)
        return stored["x"], stored["y"]


def _some_of(items: list[str]) -> list[str]:
    return [items[row] for row in np.random.default_rng(0).permutation(len(items))[:_MOST_SAMPLES]]


def _pixels(files: list[bytes]) -> Tensor:
    return torch.stack([v2.functional.to_image(Image.open(io.BytesIO(file)).convert("RGB")) for file in files]) / 255


def _pacs(data: Path, style: str) -> Domain:
    files = files_in(data / "pacs" / "pacs_96.tar.gz", style)
    names = _some_of(sorted(files))
    classes = np.unique([Path(name).parent.name for name in names], return_inverse=True)[1]
    return v2.functional.resize(_pixels([files[name] for name in names]), [_PACS_SIDE]), torch.from_numpy(classes)


def _digits(data: Path, name: str) -> Domain:
    if name == "mnist_m":
        labels = dict(line.split() for line in (data / name / "mnist_m_test_labels.txt").read_text().splitlines())
        names = _some_of(list(labels))
        x = _pixels([(data / name / "mnist_m_test" / file).read_bytes() for file in names])
        # Without their margin of two pixels, the digits are as large as MNIST's.
        x, y = x[..., 2:-2, 2:-2], torch.tensor([int(labels[file]) for file in names])
    else:
        with np.load(data / "usps" / "mnist_usps.npz") as content:
            x, y = torch.from_numpy(content[f"X_{name}"]).float(), torch.from_numpy(content[f"y_{name}"]) - 1
        x = x.view(-1, 1, 16, 16).expand(-1, 3, -1, -1)
    return v2.functional.resize(x, [_DIGIT_SIDE]), y


def _spoken(data: Path, speaker: str) -> Domain:
    """The logarithm of a mel spectrogram of the first second, by take."""
    files = files_in(data / "fsdd" / "recordings.tar.gz", "recordings")
    names = sorted((name for name in files if f"_{speaker}_" in name), key=lambda name: int(name[:-4].split("_")[-1]))
    sounds = []
    for name in names:
        with wave.open(io.BytesIO(files[name])) as recording:
            sound = torch.frombuffer(bytearray(recording.readframes(8000)), dtype=torch.int16) / 2**15
        sounds.append(F.pad(sound, (0, 8000 - len(sound))))
    power = torch.stft(torch.stack(sounds), 256, 256, window=torch.hann_window(256), return_complex=True).abs().square()
    bands = torch.from_numpy(mel_filter_bank(129, _MEL_BANDS, 0, 4000, 8000)).float()
    return (bands.T @ power + 1e-6).log10()[:, None], torch.tensor([int(Path(name).name[0]) for name in names])


def _har(data: Path, subject: str) -> Domain:
    with np.load(data / "har" / "inertial_signals.npz") as content:
        own = content["subject"] == int(subject)
        x, y = content["X"][own], content["y"][own]
    order = as_recorded(x)
    return torch.from_numpy(x[order]).float(), torch.from_numpy(y[order] - 1)


def _reviews(data: Path, goods: str) -> Domain:
    """The ids of each review's first tokens, padded with zeros."""
    labels = reviews_of(data, goods)
    texts, tokenizer = _some_of(list(labels)), AutoTokenizer.from_pretrained(TEXT_ENCODER)
    tokens = tokenizer(texts, padding=True, truncation=True, max_length=_TOKENS, return_tensors="pt")
    return tokens["input_ids"], torch.tensor([labels[text] for text in texts])


_READERS: dict[str, Callable[[Path, str], Domain]] = {
    "pacs": _pacs,
    "digits": _digits,
    "spoken": _spoken,
    "har": _har,
    "reviews": _reviews,
}
_DOMAINS: dict[str, list[tuple[str, str]]] = {
    "pacs": [("art_painting", "cartoon"), ("photo", "sketch")],
    "digits": [("mnist", "mnist_m"), ("mnist", "usps"), ("usps", "mnist"), ("usps", "mnist_m")],
    "spoken": [("jackson", "george"), ("theo", "nicolas"), ("lucas", "theo"), ("yweweler", "jackson")],
    "har": [("2", "11"), ("6", "23"), ("7", "13"), ("9", "18"), ("12", "16"), ("18", "27")],
    "reviews": [("books", "kitchen"), ("electronics", "dvd")],
}
PAIRS = [Pair(name, *pair, index % 2 == 1) for name, pairs in _DOMAINS.items() for index, pair in enumerate(pairs)]
