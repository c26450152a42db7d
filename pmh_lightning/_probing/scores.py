"""Finds the task's score, on clean data and under each shift, among the values that the module logged."""

import re
import statistics
from collections.abc import Mapping
from typing import Literal

from pmh_lightning.errors import PMHError, choices_hint

OverShifts = Literal["mean", "worst"]

_FIRST_LOADER = "/dataloader_idx_0"
_LOWER_IS_BETTER = {"loss", "error", "err", "mae", "mse", "rmse", "mape", "wer", "cer", "nll", "perplexity", "ppl"}
_HIGHER_IS_BETTER = {"accuracy", "acc", "auc", "auroc", "f1", "map", "iou", "miou", "dice", "r2", "precision", "recall"}


def joined(results: list[Mapping[str, float]]) -> dict[str, float]:
    """Lightning's results, a mapping for each loader, as one in which the first loader's names have no suffix."""
    return {name.removesuffix(_FIRST_LOADER): value for result in results for name, value in result.items()}


def score_name(given: str | None, logged: Mapping[str, float], step: str) -> str:
    names = [name for name in logged if not any(name.startswith(f"{other}/") for other in logged)]
    if given is None and len(names) == 1:
        return names[0]
    if given is not None and given in logged:
        return given
    if not logged:
        raise PMHError(f"`score`: `{step}` logs nothing. Log the task's score there with `self.log`.")
    problem = (
        f"`{step}` logs several values, so pass the name of one"
        if given is None
        else f"`{step}` does not log {given!r}"
    )
    raise PMHError(f"`score`: {problem}. {choices_hint(given or '', names)}")


def by_shift(score: str, logged: Mapping[str, float]) -> dict[str, float]:
    """The values logged as ``SCORE/SHIFT``."""
    return {name.removeprefix(f"{score}/"): value for name, value in logged.items() if name.startswith(f"{score}/")}


def over_shifts(how: OverShifts, values: list[float], higher_is_better: bool) -> float:
    return statistics.fmean(values) if how == "mean" else (min if higher_is_better else max)(values)


def direction_of(score: str) -> bool:
    """Whether higher is better."""
    words = set(re.split(r"[^a-z0-9]+", score.lower()))
    if bool(words & _HIGHER_IS_BETTER) == bool(words & _LOWER_IS_BETTER):
        raise PMHError(f"`higher_is_better`: the name {score!r} does not say which way is better. Pass True or False.")
    return bool(words & _HIGHER_IS_BETTER)
