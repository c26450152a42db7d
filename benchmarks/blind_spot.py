"""The blind-spot ratio and paraphrase drift of text encoders. Run: python -m benchmarks.blind_spot --help

The pairs are PAWS's, or are generated from SST-2's development sentences. A generated paraphrase swaps words for their
synonyms, and a generated look-alike swaps the same words for unrelated ones from the same list.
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

from benchmarks import paws
from benchmarks.paws import Pairs
from pmh_lightning.metrics.functional import blind_spot_ratio
from pmh_lightning.report.tables import Table

_BATCH = 16


def generated(root: Path, count: int) -> tuple[Pairs, Pairs]:
    """Paraphrases and look-alikes of the same sentences, shortest first so that batches need little padding."""
    synonyms, draw, found = shifts.synonyms(), random.Random(0), []
    for sentence in files.read_labelled(root)[1]:
        words = sentence.text.split()
        if any(word in synonyms for word in words):
            same = [draw.choice(synonyms[word]) if word in synonyms else word for word in words]
            other = [draw.choice(sorted(synonyms.keys() - {w, *synonyms[w]})) if w in synonyms else w for w in words]
            found.append((" ".join(words), " ".join(same), " ".join(other)))
    found = sorted(draw.sample(found, min(count, len(found))), key=lambda triple: len(triple[0]))
    return [(text, same) for text, same, _ in found], [(text, other) for text, _, other in found]


def of_paws(path: Path, count: int) -> tuple[Pairs, Pairs]:
    """The first paraphrases and the first look-alikes in one of PAWS's files, shortest first."""
    same, other = (sorted(pairs[:count], key=lambda pair: len(pair[0])) for pairs in paws.read(path))
    return same, other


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


def row(name: str, model: SentimentClassifier, same: Pairs, other: Pairs, *, paired: bool) -> list[str]:
    """``paired`` says that both kinds of pair come from the same sentences, which the bootstrap then draws together."""
    sides = list(zip(*same, *other, strict=True))
    texts = tuple(dict.fromkeys(text for side in sides for text in side))  # a generated original is in two pairs
    by_text = dict(zip(texts, features(model.eval(), texts), strict=True))
    first, second = (torch.stack([by_text[text] for text in side]) for side in sides)
    ratio = blind_spot_ratio(first, second, torch.arange(len(first)) < len(same))
    distances = np.split((1 - F.cosine_similarity(first, second)).numpy(), [len(same)])
    low, high = stats.bootstrap(
        distances, lambda a, b: np.array([a.mean(), a.mean() / b.mean()]), paired=paired, vectorized=False, rng=0
    ).confidence_interval
    size = sum(parameter.numel() for parameter in model.parameters()) / 1e6
    drift = f"{distances[0].mean():.4f} ({low[0]:.4f} to {high[0]:.4f})"
    return [name, f"{size:.0f}", drift, f"{ratio:.3f} ({low[1]:.3f} to {high[1]:.3f})"]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.blind_spot", description=__doc__)
    parser.add_argument("models", nargs="+", help="Names on Hugging Face, or checkpoints of the sst2 task.")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--root", type=Path, help="SST-2's folder.")
    source.add_argument("--paws", type=Path, help="One of PAWS's .tsv files.")
    parser.add_argument("--sentences", type=int, default=200)
    given = parser.parse_args(arguments)
    pairs = of_paws(given.paws, given.sentences) if given.paws else generated(given.root, given.sentences)
    rows = [row(name, model, *pairs, paired=not given.paws) for name, model in models(given.models)]
    print(Table("blind_spot", ["model", "parameters, M", "paraphrase drift", "blind-spot ratio"], rows).markdown())


if __name__ == "__main__":
    main()
