"""How the columns of a deployment differ from the source's, as JSON for a study's report."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pmh_lightning.domains.tables.columns import Feature

_MOST_COLUMNS = 15
_MOST_ROWS_COMPARED = 20_000
_FALSE_ALARMS = 0.05


def column_shift(features: Sequence[Feature]) -> dict[str, Any]:
    """The columns that moved most, and those that lack the most values.

    A column's distance is the largest difference between the sides in the share of rows below any value (the
    Kolmogorov-Smirnov statistic) or in any one category. It has moved if that is beyond chance for so many columns.
    """
    distances = np.array([_distance(feature) for feature in features]).reshape(-1, 2)
    # The Dvoretzky-Kiefer-Wolfowitz bound, which holds with ties too.
    has_moved = distances[:, 0] ** 2 * distances[:, 1] > np.log(2 * len(features) / _FALSE_ALARMS) / 2
    farthest = np.argsort(-distances[:, 0], kind="stable")[:_MOST_COLUMNS]
    gaps = {f.name: [float(np.isnan(side).mean()) for side in (f.source, f.deployment)] for f in features}
    holed = sorted((name for name in gaps if any(gaps[name])), key=lambda name: -max(gaps[name]))
    return {
        "columns": len(features),
        "moved": int(has_moved.sum()),
        "farthest": [
            {"distance": float(distances[i, 0]), "has_moved": bool(has_moved[i]), **_summary(features[i])}
            for i in farthest
        ],
        "columns_with_gaps": len(holed),
        "missing": {name: gaps[name] for name in holed[:_MOST_COLUMNS]},
    }


def _sampled(values: np.ndarray) -> np.ndarray:
    """A sample of the values, in order and without those that are missing."""
    if len(values) > _MOST_ROWS_COMPARED:
        values = np.random.default_rng(0).choice(values, _MOST_ROWS_COMPARED, replace=False)
    return np.sort(values[~np.isnan(values)])


def _shares(feature: Feature) -> list[np.ndarray]:
    sides = (_sampled(side).astype(int) for side in (feature.source, feature.deployment))
    return [np.bincount(side, minlength=len(feature.names or ())) / max(len(side), 1) for side in sides]


def _distance(feature: Feature) -> tuple[float, float]:
    """The distance between the two sides, and the number of rows that it rests on."""
    first, second = _sampled(feature.source), _sampled(feature.deployment)
    if not len(first) or not len(second):
        return 0.0, 0.0
    if feature.names is None:
        both = np.concatenate([first, second])
        shares = [side.searchsorted(both, "right") / len(side) for side in (first, second)]
    else:
        shares = _shares(feature)
    return float(np.abs(shares[0] - shares[1]).max()), len(first) * len(second) / (len(first) + len(second))


def _summary(feature: Feature) -> dict[str, Any]:
    if not feature.names:
        sides = (side[~np.isnan(side)] for side in (feature.source, feature.deployment))
        return {"name": feature.name, "moments": [[s.mean(), s.std()] if len(s) else None for s in sides]}
    shares = _shares(feature)
    place = int(np.abs(shares[0] - shares[1]).argmax())
    return {"name": feature.name, "category": feature.names[place], "shares": [side[place] for side in shares]}
