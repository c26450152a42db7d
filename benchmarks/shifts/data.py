"""Seven public data sets as tables, and the pairs of their domains."""

import gzip
import io
import re
import tarfile
from collections.abc import Callable
from itertools import pairwise, permutations
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.io import loadmat

from benchmarks.data_sets import DomainPair

Domain = tuple[np.ndarray, np.ndarray]

#: Of each domain that a pretrained network has to encode.
_MOST_IMAGES, _MOST_REVIEWS = 800, 600
_MOST_TOKENS = 128
_BANDS = (1, 3, 6, 11, 21, 65)
_OFFICE = {"amazon": "amazon", "caltech": "Caltech10", "dslr": "dslr", "webcam": "webcam"}


class Pair(DomainPair):
    def read(self, data: Path, cache: Path) -> tuple[Domain, Domain]:
        return _domain(self.data_set, self.source, data, cache), _domain(self.data_set, self.deployment, data, cache)


def _domain(data_set: str, name: str, data: Path, cache: Path) -> Domain:
    if not (file := cache / f"{data_set}-{name}.npz").exists():
        x, y = _READERS[data_set](data, name)
        order = np.random.default_rng(0).permutation(len(y))  # several are sorted by class
        cache.mkdir(parents=True, exist_ok=True)
        np.savez(partial := file.with_suffix(".partial.npz"), x=x[order].astype(np.float32), y=y[order].astype(int))
        partial.rename(file)
    with np.load(file) as stored:
        return stored["x"], stored["y"]


def _gas(data: Path, batch: str) -> Domain:
    with gzip.open(data / "gas" / f"batch{batch}.dat.gz", "rt") as file:
        rows = [line.split() for line in file]
    x = [[float(cell.partition(":")[2]) for cell in row[1:]] for row in rows]
    return np.array(x), np.array([int(row[0].partition(";")[0]) for row in rows])


def _office(data: Path, name: str) -> Domain:
    content = loadmat(data / "office" / "surf" / f"{_OFFICE[name]}_SURF_L10.mat")
    return content["fts"], content["labels"].ravel()


def _digits(data: Path, name: str) -> Domain:
    with np.load(data / "usps" / "mnist_usps.npz") as content:
        return content[f"X_{name}"], content[f"y_{name}"]


def _wine(data: Path, colour: str) -> Domain:
    table = pd.read_csv(data / "wine" / f"winequality-{colour}.csv").drop_duplicates()
    return table.drop(columns="quality").to_numpy(), table["quality"].to_numpy()


def _har(data: Path, subject: str) -> Domain:
    """Each channel's mean, spread, extremes and amplitude in five bands."""
    with np.load(data / "har" / "inertial_signals.npz") as content:
        own = content["subject"] == int(subject)
        windows, y = content["X"][own].astype(float), content["y"][own]
    power = np.abs(np.fft.rfft(windows)) ** 2
    bands = [np.sqrt(power[..., low:high].mean(axis=2)) for low, high in pairwise(_BANDS)]
    return np.hstack([*(f(windows, axis=2) for f in (np.mean, np.std, np.min, np.max)), *bands]), y


@torch.inference_mode()
def _pacs(data: Path, style: str) -> Domain:
    """The pooled features of an ImageNet ResNet-18."""
    import timm
    from PIL import Image
    from torchvision.transforms import v2

    files = files_in(data / "pacs" / "pacs_96.tar.gz", style)
    names = np.random.default_rng(0).permutation(sorted(files))[:_MOST_IMAGES]
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    normalised = v2.Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    pixels = torch.stack([v2.functional.to_image(Image.open(io.BytesIO(files[n])).convert("RGB")) for n in names])
    x = torch.cat([network(normalised(batch / 255)) for batch in pixels.split(32)])
    return x.numpy(), np.unique([Path(name).parent.name for name in names], return_inverse=True)[1]


@torch.inference_mode()
def _reviews(data: Path, goods: str) -> Domain:
    """MiniLM's mean over each review's first tokens."""
    from transformers import AutoModel, AutoTokenizer

    labels = reviews_of(data, goods)
    texts = list(labels)
    texts = sorted((texts[i] for i in np.random.default_rng(0).permutation(len(texts))[:_MOST_REVIEWS]), key=len)
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, network, rows = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval(), []
    for start in range(0, len(texts), 16):
        tokens = tokenizer(
            texts[start : start + 16], padding=True, truncation=True, max_length=_MOST_TOKENS, return_tensors="pt"
        )
        mask = tokens["attention_mask"][..., None]
        rows.append((network(**tokens).last_hidden_state * mask).sum(dim=1) / mask.sum(dim=1))
    return torch.cat(rows).numpy(), np.array([labels[text] for text in texts])


def reviews_of(data: Path, goods: str) -> dict[str, int]:
    """Each label by its text, which leaves out the copies."""
    files = files_in(data / "amazon_reviews" / "amazon_reviews.tar.gz", goods)
    labels: dict[str, int] = {}
    for label, kind in enumerate(("negative", "positive")):
        content = files[f"amazon_reviews/{goods}/{kind}.parsed"].decode(errors="replace")
        labels |= dict.fromkeys(re.findall(r"<review>(.*?)</review>", content, re.DOTALL), label)
    return labels


def files_in(archive: Path, folder: str) -> dict[str, bytes]:
    with tarfile.open(archive) as opened:
        within = (member for member in opened if folder in Path(member.name).parent.parts)
        return {member.name: file.read() for member in within if (file := opened.extractfile(member))}


_READERS: dict[str, Callable[[Path, str], Domain]] = {
    "gas": _gas,
    "office": _office,
    "digits": _digits,
    "wine": _wine,
    "har": _har,
    "pacs": _pacs,
    "reviews": _reviews,
}
_DOMAINS: dict[str, list[tuple[str, str]]] = {
    "gas": [("1", batch) for batch in "2345689"],
    "office": list(permutations(_OFFICE, 2)),
    "digits": [("mnist", "usps"), ("usps", "mnist")],
    "wine": [("white", "red"), ("red", "white")],
    "har": [("2", "11"), ("6", "23"), ("7", "13"), ("9", "18"), ("12", "16"), ("18", "27")],
    "pacs": [("photo", "art_painting"), ("art_painting", "cartoon"), ("cartoon", "sketch"), ("sketch", "photo")],
    "reviews": [("books", "dvd"), ("electronics", "kitchen"), ("dvd", "electronics"), ("kitchen", "books")],
}
PAIRS = [Pair(name, *pair, index % 2 == 1) for name, pairs in _DOMAINS.items() for index, pair in enumerate(pairs)]
