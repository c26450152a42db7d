"""Compares the adapters with each other, and with none, over seeds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import nn

from pmh_lightning.adapters.adapter import Adapter
from pmh_lightning.adapters.features import Features, require_features
from pmh_lightning.adapters.measures import Head, accuracies, adapted, damage
from pmh_lightning.adapters.probe import best_inverse_penalty, linear_probe
from pmh_lightning.adapters.result import NO_ADAPTER, Comparison, add_share_won_back
from pmh_lightning.adapters.settings import METHODS, Settings
from pmh_lightning.adapters.training import KEEP_COORDINATES, fit, require_fit
from pmh_lightning.errors import PMHError, require_count
from pmh_lightning.randomness import generator_for

SEEDS = 5

#: Every method gets as many tries: its learning rate, or the linear adapter's weight, times each of these.
_FACTORS = (1 / 3, 1, 3)
_SHARE_LEFT_OUT = 0.1


def compare(
    train: Features,
    val: Features,
    test: Features,
    *,
    methods: Sequence[str] = METHODS,
    seeds: int = SEEDS,
    settings: Settings | None = None,
    head: Head | None = None,
    trainer: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Comparison:
    """Fit each kind of adapter on several seeds, and score it by a linear classifier of the adapted features.

    That classifier, the probe, is trained on clean features alone. Each seed leaves out another tenth of the training
    samples, so that the methods without randomness vary too.

    Args:
        train: The labelled features that adapters and probes are fitted to.
        val: The labelled features that choose, on the first seed, among three values of one setting for each method.
        test: The labelled features that the scores are reported on.
        methods: The names of the methods to compare, out of those that ``fit`` takes. By default all are compared. The
            features without an adapter are always scored, under the name ``"none"``.
        seeds: The number of seeds.
        settings: The settings that the methods start from. A ``width`` applies only to the methods that can change it.
        head: The existing classifier of the encoder's features. By default it is the probe that is trained without an
            adapter.
        trainer: Arguments for Lightning's Trainer, such as ``{"devices": 2}``. By default one device is used.
        progress: Whether to show a progress bar.

    Returns:
        The scores of each method on each seed, and each method's adapter from the first seed.

    Raises:
        PMHError: If a method is unknown, if the features differ in width, or if any lack labels of two classes.

    Example:
        >>> clean = torch.randn(90, 4)
        >>> features = Features(clean, (clean + torch.randn(90, 1))[None], (clean[:, 0] > clean[:, 1]).long())
        >>> splits = features[:30], features[30:60], features[60:]
        >>> list(compare(*splits, methods=["linear"], seeds=1, progress=False).means("augmented"))
        ['none', 'linear']
    """
    settings, methods = settings or Settings(), [methods] if isinstance(methods, str) else list(dict.fromkeys(methods))
    require_comparison(methods, seeds, settings)
    _require_labelled(train=train, val=val, test=test)
    if head is not None:
        accuracies(head, val)  # a head that does not fit should fail before the training
    bench = _Bench(train, best_inverse_penalty(train, val), trainer)
    result = Comparison([], [], _setup(train, val, test, settings, bench.inverse_penalty))
    heads: dict[int, Head] = {}
    chosen: dict[str, Settings] = {}
    plan = [(method, seed) for method in (NO_ADAPTER, *methods) for seed in range(seeds)]
    for method, seed in track(plan, "Adapters", console=Console(stderr=True), disable=not progress):
        if method == NO_ADAPTER:
            adapter: nn.Module = nn.Identity()
            probe = bench.probe(adapter, seed)
            heads[seed] = probe if head is None else head
        elif seed == 0:
            chosen[method], adapter, probe = _tune(bench, method, _for(method, settings), val, result.trials.extend)
            result.adapters[method] = adapter
        else:
            adapter, probe = bench.fit(method, chosen[method], seed)
        after = adapted(adapter, test)
        measured = damage(adapter, test, heads[seed] if after.clean.shape == test.clean.shape else None)
        clean, augmented = accuracies(probe, after)
        metrics = {"clean": clean, "augmented": augmented, **asdict(measured)}
        result.runs.append({"method": method, "seed": seed, "metrics": metrics})
    add_share_won_back(result.runs)
    return result


def require_comparison(methods: Sequence[str], seeds: int, settings: Settings) -> None:
    require_count("seeds", seeds)
    if not methods:
        raise PMHError(f"`methods`: the list is empty. Name some of {', '.join(METHODS)}.")
    for method in methods:
        require_fit(method, _for(method, settings))


@dataclass(frozen=True)
class _Bench:
    """What all runs share."""

    train: Features
    inverse_penalty: float
    trainer: Mapping[str, Any] | None

    def fit(self, method: str, settings: Settings, seed: int) -> tuple[Adapter, Head]:
        adapter = fit(self._rows(seed), method, settings, seed=seed, trainer=self.trainer)
        return adapter, self.probe(adapter, seed)

    def probe(self, adapter: nn.Module, seed: int) -> Head:
        return linear_probe(adapted(adapter, self._rows(seed)), self.inverse_penalty)

    def _rows(self, seed: int) -> Features:
        order = torch.randperm(len(self.train), generator=generator_for("cpu", "adapter rows", seed))
        return self.train[order[int(_SHARE_LEFT_OUT * len(order)) :]]


def _tune(
    bench: _Bench, method: str, settings: Settings, val: Features, record: Callable[[list[dict[str, Any]]], None]
) -> tuple[Settings, Adapter, Head]:
    """The try with the best mean of the clean and the augmented validation accuracy."""
    name, tries, trials = "weight" if method == "linear" else "learning_rate", [], []
    for factor in _FACTORS:
        change = {name: float(f"{factor * getattr(settings, name):.6g}")}
        tried = replace(settings, **change)  # type: ignore[arg-type]
        adapter, probe = bench.fit(method, tried, 0)
        clean, augmented = accuracies(probe, adapted(adapter, val))
        tries.append((clean + augmented, (tried, adapter, probe)))
        trials.append({"method": method, "settings": change, "clean": clean, "augmented": augmented})
    best = max(range(len(tries)), key=lambda index: tries[index][0])
    record([trial | {"chosen": index == best} for index, trial in enumerate(trials)])
    return tries[best][1]


def _for(method: str, settings: Settings) -> Settings:
    return replace(settings, width=None) if method in KEEP_COORDINATES and isinstance(settings, Settings) else settings


def _require_labelled(**parts: Features) -> None:
    for name, features in parts.items():
        require_features(name, features)
        if features.labels is None or len(features.labels[features.labels >= 0].unique()) < 2:
            raise PMHError(
                f"`{name}`: a comparison scores a linear classifier, which needs labels of two classes or more. Give "
                "batches (x, y) with classes y, or fit one adapter, which needs none."
            )
    widths = {features.clean.shape[1] for features in parts.values()}
    if len(widths) > 1:
        raise PMHError(f"`train`, `val` and `test` have features of widths {sorted(widths)}. Use one encoder for all.")


def _setup(
    train: Features, val: Features, test: Features, settings: Settings, inverse_penalty: float
) -> dict[str, Any]:
    return {
        "rows": {"train": len(train), "val": len(val), "test": len(test)},
        "draws": len(train.augmented),
        "width": train.clean.shape[1],
        "settings": asdict(settings),
        "probe_inverse_penalty": inverse_penalty,
    }
