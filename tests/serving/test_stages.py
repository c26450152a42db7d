from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_wine
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pmh_lightning._storage.models import load, save
from pmh_lightning._storage.stages import Constant, Ensemble
from pmh_lightning.domains.tables.conversion import from_sklearn
from pmh_lightning.errors import PMHError

X, Y = load_wine(return_X_y=True)
X = X.astype(np.float32)


def stored(stage):
    save(stage, Path("stage.safetensors"))
    return load(Path("stage.safetensors"))


@pytest.mark.parametrize("seen", [(0, 1, 2), (0, 2)])
@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(StandardScaler(), LogisticRegression()),
        HistGradientBoostingClassifier(max_iter=5, min_samples_leaf=3),
        DummyClassifier(),
    ],
)
def test_a_stored_classifier_gives_scikit_learns_probabilities(model, seen):
    model.fit(X[np.isin(Y, seen)][::2], Y[np.isin(Y, seen)][::2])
    expected = np.zeros((len(X), 3))
    expected[:, seen] = model.predict_proba(X)
    found = stored(from_sklearn(model, classes=3))(torch.from_numpy(X)).softmax(dim=1)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("model", [Ridge(), HistGradientBoostingRegressor(max_iter=5), DummyRegressor()])
def test_a_stored_regressor_gives_scikit_learns_predictions(model):
    model.fit(X[::2, 1:], X[::2, 0])
    found = stored(from_sklearn(model))(torch.from_numpy(X[:, 1:]))
    np.testing.assert_allclose(found, model.predict(X[:, 1:])[:, None], rtol=1e-5)


def test_an_ensemble_averages_probabilities_or_quantities_by_its_weights():
    first, second = Constant(torch.tensor([0.9, 0.1]).log()), Constant(torch.tensor([0.5, 0.5]).log() + 7)
    x = torch.zeros(1, 4)
    mixed = stored(Ensemble([first, second, first], [2, 1, 1]))(x).softmax(dim=1)
    torch.testing.assert_close(mixed, torch.tensor([[0.8, 0.2]]))
    quantities = [Constant(torch.tensor([value])) for value in (1.0, 4.0)]
    assert stored(Ensemble(quantities, of_classes=False))(x).item() == 2.5


def test_a_cut_file_is_named():
    stored(Constant(torch.ones(2)))
    path = Path("stage.safetensors")
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(PMHError, match=r"stage\.safetensors is not a whole model"):
        load(path)
