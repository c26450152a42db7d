"""What makes two calls of ``study`` the same study, so that one may go on from the other's runs."""

import inspect
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from pmh_lightning._trainers import ONE_DEVICE
from pmh_lightning.callbacks import Baseline, PMHCallback
from pmh_lightning.errors import PMHError
from pmh_lightning.estimate import PGD
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.study.result import StudyResult

WITHOUT_EFFECT_ON_RESULTS = {
    "accelerator",
    "default_root_dir",
    "enable_checkpointing",
    "enable_model_summary",
    "enable_progress_bar",
    "log_every_n_steps",
    "logger",
    "profiler",
}


def describe(value: Any) -> Any:
    """``value`` as JSON that is the same in every process."""
    if value is None or isinstance(value, bool | int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, Mapping):
        return {str(key): describe(item) for key, item in value.items() if not str(key).startswith("_")}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {tuple(value.shape)} and norm {value.float().norm():.3g}"
    if isinstance(value, Baseline):
        return {type(value).__name__: describe(vars(value))}
    if hasattr(value, "state_key"):  # a callback, which keeps most of its arguments under their own names
        names = [name for name in inspect.signature(type(value)).parameters if name not in ("dirpath", "verbose")]
        given = {name: getattr(value, name, None) for name in names}
        return {type(value).__name__: describe({k: v for k, v in given.items() if isinstance(v, int | float | str)})}
    has_own_words = isinstance(value, Nuisance | PGD) and type(value).__repr__ is not object.__repr__
    return repr(value) if has_own_words or isinstance(value, float) else type(value).__name__


def describe_trainer(options: Mapping[str, Any], processes: int) -> dict[str, Any]:
    """Which devices train changes nothing, but how many do changes the size of a step's batch."""
    kept = {name: value for name, value in options.items() if name not in {*WITHOUT_EFFECT_ON_RESULTS, *ONE_DEVICE}}
    return describe(kept | ({"processes": processes} if processes > 1 else {}))


def require_same_study(stored: StudyResult, new: StudyResult, folder: Path, other_changes: list[str]) -> None:
    # A baseline may be added later, or left out, but one that has runs may not change.
    shared = stored.settings.get("baselines", {}).keys() & new.settings["baselines"].keys() & set(stored.arms)
    before, now = (_compared(result, shared) for result in (stored, new))
    changes = [
        f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
        for key in {**before, **now}
        if before.get(key) != now.get(key)
    ]
    pairs = zip(stored.fingerprint, new.fingerprint, strict=True)
    if not changes and not all(a is None or math.isclose(a, b, rel_tol=2e-3) for a, b in pairs):
        changes = ["one training step gives other results, so the data, the model, the optimiser or the device differs"]
    changes = changes or other_changes
    if changes:
        raise PMHError(f"`out`: {folder} holds a different study: {'; '.join(changes[:3])}. Choose another folder.")


def _compared(result: StudyResult, baselines: Iterable[str]) -> dict[str, Any]:
    """An argument of the callback that was left out counts as its default."""
    pmh = describe(PMHCallback.__init__.__kwdefaults__) | result.settings["pmh"]
    shared = {name: result.settings["baselines"][name] for name in baselines}
    own = {"score": result.score, "clean_limit": result.clean_limit, "pmh": pmh, "baselines": shared}
    return flattened(result.settings | own)


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in settings.items():
        flat.update(flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value})
    return flat
