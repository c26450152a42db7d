"""skada's shallow methods at their defaults. They train on all the source's rows."""

import warnings

import numpy as np
import skada
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from benchmarks.shifts.data import Domain

_MOST_COMPONENTS = 48


def predictions(source: Domain, deployment: np.ndarray) -> dict[str, np.ndarray]:
    """By method, the classes of the deployment's rows. Each side is standardised by itself, as is usual for these."""
    x = np.vstack([StandardScaler().fit_transform(rows.astype(float)) for rows in (source[0], deployment)])
    y = np.concatenate([source[1], np.full(len(deployment), -1)])
    domain = np.where(y >= 0, 1, -2)
    components = min(_MOST_COMPONENTS, x.shape[1])
    linear = LogisticRegression(max_iter=300)
    methods = {
        "skada_coral": (skada.CORALAdapter(), linear),
        "skada_coral_svm": (skada.CORALAdapter(), SVC()),
        "skada_subspace": (skada.SubspaceAlignmentAdapter(n_components=components, random_state=0), linear),
        "skada_transport": (skada.OTMappingAdapter(), linear),
    }
    found = {}
    for name, steps in methods.items():
        with warnings.catch_warnings(action="ignore"):
            model = skada.make_da_pipeline(*steps).fit(x, y, sample_domain=domain)
            found[name] = model.predict(x[y < 0], sample_domain=domain[y < 0])
    return found
