"""The arms that need no Trainer, against scikit-learn and closed forms."""

import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch.nn import functional as F

from pmh_lightning._storage import models
from pmh_lightning._storage.stages import Affine
from pmh_lightning.arms.samples import Samples
from pmh_lightning.domains.tables import ensemble, rivals
from pmh_lightning.domains.tables.adapted import adapted
from pmh_lightning.domains.tables.arms import TABLE_ARMS


def blobs(rows, width=6, classes=3, apart=3.0):
    y = torch.arange(rows) % classes
    return apart * F.one_hot(y, width) + torch.randn(rows, width), y


def samples_of(source, deployment, labelled=0, classes=3):
    x, y = deployment
    return Samples(source, (x[:labelled], y[:labelled]), x[labelled:], classes)


def accuracy(model, x, y):
    return float((model(x).argmax(dim=1) == y).float().mean())


def test_own_scale_is_logistic_regression_with_a_scaler_for_each_side():
    (x, y), (there, labels) = blobs(300), blobs(600)
    there = 4 * there + torch.arange(6)
    expected = LogisticRegression().fit(StandardScaler().fit_transform(x), y)
    found = rivals.own_scale(samples_of((x, y), (there, labels))).model(there).softmax(dim=1)
    np.testing.assert_allclose(found, expected.predict_proba(StandardScaler().fit_transform(there)), atol=0.01)


def test_the_penalty_of_the_linear_model_is_a_ridge_in_the_nuisances_metric():
    (x, y), nuisance = blobs(200, apart=1.0), torch.randn(2, 6)
    start = Affine(torch.zeros(3, 6), torch.zeros(3))
    found = ensemble.logistic(x, F.one_hot(y).float(), torch.ones(200), nuisance, start, steps=200)
    whitened = x @ torch.linalg.cholesky(torch.linalg.inv(6 * 2e-4 * torch.eye(6) + nuisance.T @ nuisance))
    expected = LogisticRegression(C=1 / 200, tol=1e-8).fit(whitened.double(), y).predict_proba(whitened)
    np.testing.assert_allclose(found(x).softmax(dim=1), expected, atol=2e-3)


def test_with_every_row_labelled_and_no_penalty_the_kernel_model_is_kernel_ridge_regression():
    x, y = blobs(90)
    rows, new = ensemble._Rows(x, F.one_hot(y).float(), 60, torch.full((3,), 1 / 3), 0.3), torch.randn(20, 6)
    ridge = KernelRidge(alpha=0.3, kernel="rbf", gamma=1.5)
    expected = ridge.fit(F.normalize(x), F.one_hot(y) - 1 / 3, [1] * 60 + [4] * 30).predict(F.normalize(new))
    found = (ensemble._kernel(rows, 0.0)(new) - rows.prior.log()).numpy()
    np.testing.assert_allclose(found / found.std(), expected / expected.std(), atol=1e-3)


def test_the_nuisance_is_each_classs_move_weighted_by_its_share():
    (x, y), moves = blobs(60), torch.randn(3, 6)
    kept = y < 2
    found = ensemble.class_moves(torch.cat([x, (x + moves[y])[kept]]), F.one_hot(torch.cat([y, y[kept]])).float(), 60)
    torch.testing.assert_close(found.T @ found, moves[:2].T @ moves[:2] / 2)


def test_the_ensemble_follows_a_shift_that_defeats_the_linear_model_and_is_stored_whole(tmp_path):
    source, (x, y) = blobs(150), blobs(150)
    x = 3 * x + torch.tensor([20.0, 0, 0, 0, 0, 0])
    sides = samples_of(source, (x, y))
    model = adapted(sides).model
    assert accuracy(rivals.linear(sides).model, x, y) < 0.5
    assert accuracy(model, x, y) > 0.9
    assert not torch.allclose(model(x), adapted(sides, pmh=0.0).model(x), atol=1e-4)
    models.save(model, tmp_path / "model.safetensors")
    stored = models.load(tmp_path / "model.safetensors")
    torch.testing.assert_close(torch.cat([stored(row) for row in x[:9].split(1)]), model(x)[:9], atol=1e-4, rtol=1e-3)


def test_a_few_labels_help_where_the_guesses_go_wrong():
    source, (x, y) = blobs(150), blobs(150)
    x = x.roll(3, dims=1) + 0.1 * x
    with_labels, without = (adapted(samples_of(source, (x, y), labelled)).model for labelled in (15, 0))
    assert accuracy(with_labels, x[15:], y[15:]) > accuracy(without, x[15:], y[15:]) + 0.1


@pytest.mark.parametrize("arm", ["constant", "linear", "boosting", "own_scale", "own_scale_labelled", "adapted"])
@pytest.mark.parametrize(("width", "labelled"), [(1, 0), (80, 7), (3, 8)])
def test_tiny_odd_tables_give_finite_models(arm, width, labelled):
    x, there = torch.randn(20, width), torch.ones(8, width)
    x[:, 1:2] = 0
    y = torch.tensor([0] * 19 + [2])  # the class 1 is in no training row
    fit = next(found.fit for found in TABLE_ARMS if found.name == arm)
    outputs = fit(samples_of((x, y), (there, y[:8]), labelled)).model(torch.cat([x, there]))
    assert outputs.shape == (28, 3)
    assert outputs.isfinite().all()
