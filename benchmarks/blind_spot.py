"""The blind-spot ratio and paraphrase drift of text encoders. Run: python -m benchmarks.blind_spot --help

The pairs are generated from SST-2's development sentences. A paraphrase swaps words for their synonyms, and a
look-alike swaps the same words for unrelated ones from the same list.
"""

import argparse
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from pmh_tasks.sst2 import files, shifts
from pmh_tasks.sst2.files import Sentence
from pmh_tasks.sst2.model import SentimentClassifier
from scipy import stats
from torch import Tensor
from torch.nn import functional as F

from pmh_lightning.metrics.functional import blind_spot_ratio
from pmh_lightning.report.tables import Table

_BATCH = 16


def triples(root: Path, count: int) -> list[tuple[str, str, str]]:
    """An original, its paraphrase and its look-alike, shortest first so that batches need little padding."""
    synonyms, draw, found = shifts.synonyms(), random.Random(0), []
    for sentence in files.read_labelled(root)[1]:
        words = sentence.text.split()
        if any(word in synonyms for word in words):
            same = [draw.choice(synonyms[word]) if word in synonyms else word for word in words]
            other = [draw.choice(sorted(synonyms.keys() - {w, *synonyms[w]})) if w in synonyms else w for w in words]
            found.append((" ".join(words), " ".join(same), " ".join(other)))
    return sorted(draw.sample(found, min(count, len(found))), key=lambda triple: len(triple[0]))


def models(names: list[str]) -> Iterator[tuple[str, SentimentClassifier]]:
    for name in names:
        if name.endswith(".ckpt"):
            yield Path(name).parent.name, SentimentClassifier.load_from_checkpoint(name, "cpu", weights_only=True)
        else:
            yield name, SentimentClassifier(name)


@torch.no_grad()
def features(model: SentimentClassifier, texts: tuple[str, ...]) -> Tensor:
    batches = (texts[start : start + _BATCH] for start in range(0, len(texts), _BATCH))
    return torch.cat([model.backbone(model.encode([Sentence(text, 0) for text in batch])) for batch in batches])


def row(name: str, model: SentimentClassifier, texts: list[tuple[str, str, str]]) -> list[str]:
    original, same, other = (features(model.eval(), side) for side in zip(*texts, strict=True))
    ratio = blind_spot_ratio(original.repeat(2, 1), torch.cat([same, other]), torch.arange(2 * len(same)) < len(same))
    distances = [(1 - F.cosine_similarity(original, side)).numpy() for side in (same, other)]
    low, high = stats.bootstrap(
        distances, lambda a, b: np.array([a.mean(), a.mean() / b.mean()]), paired=True, vectorized=False, rng=0
    ).confidence_interval
    size = sum(parameter.numel() for parameter in model.parameters()) / 1e6
    drift = f"{distances[0].mean():.4f} ({low[0]:.4f} to {high[0]:.4f})"
    return [name, f"{size:.0f}", drift, f"{ratio:.3f} ({low[1]:.3f} to {high[1]:.3f})"]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.blind_spot", description=__doc__)
    parser.add_argument("models", nargs="+", help="Names on Hugging Face, or checkpoints of the sst2 task.")
    parser.add_argument("--root", type=Path, required=True, help="SST-2's folder.")
    parser.add_argument("--sentences", type=int, default=200)
    given = parser.parse_args(arguments)
    texts = triples(given.root, given.sentences)
    rows = [row(name, model, texts) for name, model in models(given.models)]
    print(Table("blind_spot", ["model", "parameters, M", "paraphrase drift", "blind-spot ratio"], rows).markdown())


if __name__ == "__main__":
    main()
