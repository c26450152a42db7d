"""How much of the accuracy that a nuisance costs an adapter can win back, and what limits it.

A frozen DINOv2 encodes CIFAR-10. Each trial changes what the default adapter is fitted to. Its ceiling is a classifier
that is trained on the same augmented features with their labels. The same command resumes.
"""

import argparse
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pmh_tasks.stl10.data import STL10Data
from pmh_tasks.stl10.shifts import rotation
from pmh_tasks.vision.shifts import pixel_noise
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

from pmh_lightning import adapters
from pmh_lightning.adapters import Features, Settings
from pmh_lightning.adapters.measures import accuracies, adapted
from pmh_lightning.adapters.probe import best_inverse_penalty, linear_probe
from pmh_lightning.report.tables import Table

RESULTS = Path(__file__).with_suffix(".json")
_SETTINGS = Settings(epochs=10, learning_rate=9e-3)  # which validation chose in the comparison of the methods
_SEARCH = tuple(
    replace(_SETTINGS, learning_rate=rate, weight_decay=decay, hidden=hidden)
    for rate, decay, hidden in itertools.product((9e-3, 3e-2), (0.1, 1.0), (512, 2048))
)
_PARTS = ("class", "patches", "block 9", "block 6")


@dataclass(frozen=True)
class Trial:
    images: int = 2000
    draws: int = 2
    parts: tuple[str, ...] = ("class",)
    candidates: tuple[Settings, ...] = (_SETTINGS,)


TRIALS = {
    "2,000 images, 2 draws": Trial(),
    "a search over 8 settings": Trial(candidates=_SEARCH),
    "4 draws": Trial(draws=4),
    "with the patch tokens' mean": Trial(parts=("class", "patches")),
    "with blocks 6 and 9": Trial(parts=("class", "block 9", "block 6")),
    "20,000 images, 1 draw": Trial(images=20_000, draws=1),
    "20,000 images, patches and blocks": Trial(images=20_000, draws=1, parts=_PARTS),
}


class AllParts(nn.Module):
    """Gives the features that ``_PARTS`` names side by side, so that one pass serves every trial."""

    def __init__(self) -> None:
        super().__init__()
        encoder: Any = adapters.pretrained("facebook/dinov2-small", size=84)
        self.prepare, self.network = encoder.prepare, encoder.network.encoder

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.network(self.prepare(pixels), output_hidden_states=True)
        last, earlier = output.last_hidden_state, (output.hidden_states[block][:, 0] for block in (9, 6))
        return torch.cat([last[:, 0], last[:, 1:].mean(dim=1), *map(self.network.layernorm, earlier)], dim=1)


def with_parts(features: Features, parts: tuple[str, ...]) -> Features:
    columns = torch.arange(features.clean.shape[1]).view(len(_PARTS), -1)[list(map(_PARTS.index, parts))].flatten()
    return Features(features.clean[:, columns], features.augmented[..., columns], features.labels)


def measure(train: Features, val: Features, test: Features, candidates: tuple[Settings, ...]) -> dict[str, Any]:
    """Test accuracies, clean and augmented. Every choice is made on the validation data."""
    inverse_penalty = best_inverse_penalty(train[:2000], val)

    def scorer(adapter: nn.Module) -> Callable[[Features], tuple[float, float]]:
        probe = linear_probe(adapted(adapter, train), inverse_penalty)
        return lambda features: accuracies(probe, adapted(adapter, features))

    scorers = (scorer(adapters.fit(train, settings=settings)) for settings in candidates)
    best = max(scorers, key=lambda score: sum(score(val)))
    return {"none": scorer(nn.Identity())(test), "adapter": best(test), "ceiling": ceiling(train, val, test)}


def ceiling(train: Features, val: Features, test: Features) -> float:
    """The augmented test accuracy of a linear or a two-layer classifier of augmented features, whichever is better."""
    mean, scale = train.augmented.mean(dim=(0, 1)), train.augmented.std()

    def labelled(features: Features) -> tuple[Any, Any]:
        assert features.labels is not None
        rows = (features.augmented.flatten(0, 1) - mean) / scale
        return rows.numpy(), features.labels.repeat(len(features.augmented)).numpy()

    models = [LogisticRegression(C=value, max_iter=1000) for value in (0.003, 0.03)]
    models.append(MLPClassifier(512, alpha=0.1, early_stopping=True, n_iter_no_change=3, random_state=0))
    best = max((model.fit(*labelled(train)) for model in models), key=lambda model: model.score(*labelled(val)))
    return float(best.score(*labelled(test)))


def tables(results: dict[str, dict[str, Any]]) -> Iterator[Table]:
    header = ["trial", "no adapter: clean, %", "augmented", "adapter: clean", "augmented", "won back", "ceiling"]
    for nuisance, trials in results.items():
        rows = []
        for name, found in trials.items():
            clean, augmented = found["none"]
            won_back = ((score - augmented) / (clean - augmented) for score in (found["adapter"][1], found["ceiling"]))
            rows.append([name, *(f"{100 * x:.1f}" for x in (clean, augmented, *found["adapter"], *won_back))])
        yield Table(nuisance, header, rows)


def main(cifar10: str, path: Path) -> None:
    results = json.loads(path.read_bytes()) if path.exists() else {}
    encoder, data = AllParts().eval(), STL10Data(cifar10, val_images=500, test_images=2000)
    data.prepare_data()
    data.setup("fit")
    for label, trial in TRIALS.items():
        for name, nuisance in (("rotation", rotation()), ("noise", pixel_noise())):
            if label in results.setdefault(name, {}):
                continue
            sets = (Subset(data.train_set, range(trial.images)), trial.draws), (data.val_set, 1), (data.test_set, 1)
            train, val, test = (
                with_parts(adapters.extract(encoder, DataLoader(rows, 100), nuisance, draws=n, seed=seed), trial.parts)
                for seed, (rows, n) in enumerate(sets)
            )
            results[name][label] = measure(train, val, test, trial.candidates)
            path.write_text(json.dumps(results) + "\n")
    print(*(table.markdown() for table in tables(results)), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.adapter_limits", description=__doc__)
    parser.add_argument("--data", required=True, help="the folder that holds CIFAR-10")
    parser.add_argument("--results", type=Path, default=RESULTS, help="by default, the published results")
    options = parser.parse_args()
    main(options.data, options.results)
