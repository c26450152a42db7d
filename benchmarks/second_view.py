"""Fine-tunes a small sentence encoder on SST-2 with typos or with PAWS's paraphrases as its second view.

It resumes from benchmarks/second_view.json, and prints the table.
"""

import argparse
import json
import random
import string
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer, seed_everything
from pmh_tasks.sst2.data import SST2Data
from pmh_tasks.sst2.files import Sentence
from pmh_tasks.sst2.model import SentimentClassifier
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks import paws
from pmh_lightning import PMHCallback
from pmh_lightning._trainers import QUIET, lightning_hushed
from pmh_lightning.metrics import functional
from pmh_lightning.nuisance import SecondView
from pmh_lightning.report.tables import Table

RESULTS = Path(__file__).with_suffix(".json")
ARMS = [
    ("none", "erm"),
    ("typos", "augment"),
    ("typos", "augment_full"),
    ("typos", "matched"),
    ("typos", "isotropic"),
    ("paws", "matched"),
    ("paws", "isotropic"),
]
SEEDS, STEPS, LAYERS, TYPO_RATE = 3, 120, 3, 0.3


def with_typos(sentence: Sentence) -> Sentence:
    """In some of the longer words a letter is dropped, doubled, replaced, or swapped with the next."""

    def mistyped(word: str) -> str:
        if len(word) < 4 or random.random() > TYPO_RATE:
            return word
        at = random.randrange(1, len(word) - 1)
        a, b = word[at], word[at + 1]
        return (
            word[:at] + random.choice([b, a + a + b, random.choice(string.ascii_lowercase) + b, b + a]) + word[at + 2 :]
        )

    return sentence._replace(text=" ".join(map(mistyped, sentence.text.split())))


def paraphrases(path: Path) -> list[tuple[Sentence, Sentence]]:
    same, _ = paws.read(path)
    return [(Sentence(first, 0), Sentence(second, 0)) for first, second in same]


def run(folder: Path, view: str, arm: Any, seed: int) -> dict[str, float]:
    seed_everything(seed, verbose=False)
    data = SST2Data(str(folder / "sst2"))
    model = SentimentClassifier("sentence-transformers/all-MiniLM-L6-v2", max_tokens=48, learning_rate=2e-4)
    transformer: Any = model.backbone.transformer
    transformer.encoder.layer = transformer.encoder.layer[:LAYERS]
    transformer.embeddings.requires_grad_(False)
    pairs: Any = paraphrases(folder / "paws/dev.tsv")
    loader = DataLoader(pairs, 16, collate_fn=lambda items: tuple(map(list, zip(*items, strict=True))))
    nuisance = SecondView(pairs=loader) if view == "paws" else SecondView(fn=with_typos)
    options: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0, **QUIET}
    settings: dict[str, Any] = {"arm": "augment", "fraction": 1} if arm == "augment_full" else {"arm": arm}
    Trainer(max_steps=STEPS, callbacks=[PMHCallback(nuisance, **settings)], **options).fit(model, data)

    @torch.no_grad()
    def features(sentences: list[Sentence]) -> Tensor:
        return torch.cat([model.backbone(model.encode(sentences[i : i + 32])) for i in range(0, len(sentences), 32)])

    model.eval()
    random.seed(0)
    test = list(data.test_set)  # type: ignore[call-overload]
    held_out = sorted(paraphrases(folder / "paws/test.tsv")[:400], key=lambda pair: len(pair[0].text))
    clean, typed = features(test), features(list(map(with_typos, test)))
    first, second = (features(list(side)) for side in zip(*held_out, strict=True))
    labels = torch.tensor([sentence.label for sentence in test])
    return {
        "clean, %": 100 * float((model.head(clean).argmax(1) == labels).float().mean()),
        "with typos, %": 100 * float((model.head(typed).argmax(1) == labels).float().mean()),
        "drift under typos": float(functional.drift(clean, typed)),
        "drift under paraphrase": float(functional.drift(first, second)),
        "paraphrases that agree, %": 100
        * float((model.head(first).argmax(1) == model.head(second).argmax(1)).float().mean()),
    }


def main(folder: Path) -> None:
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for seed in range(SEEDS):
        for view, arm in ARMS:
            if len(runs := results.setdefault(f"{view}/{arm}", [])) <= seed:
                runs.append({name: round(value, 4) for name, value in run(folder, view, arm, seed).items()})
                RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    print(table(results).markdown())


def table(results: dict[str, list[dict[str, float]]]) -> Table:
    """The mean and the standard deviation over seeds."""

    def cell(runs: list[dict[str, float]], column: str) -> str:
        values, digits = [run[column] for run in runs], 1 if "%" in column else 3
        return f"{np.mean(values):.{digits}f} ± {np.std(values, ddof=1):.{digits}f}"

    columns = list(next(iter(results.values()))[0])
    rows = [[*name.split("/"), *(cell(runs, column) for column in columns)] for name, runs in results.items()]
    return Table("second_view", ["second view", "arm", *columns], rows, text_columns=2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.second_view", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds sst2/ and paws/")
    with lightning_hushed():
        main(parser.parse_args().data)
