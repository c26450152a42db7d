import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from sklearn.linear_model import Ridge
from sklearn.utils.estimator_checks import check_estimator

from pmh_lightning.classical import MatchedLogisticRegression, MatchedRidge, NuisanceProjection
from pmh_lightning.classical.differences import Differences
from pmh_lightning.classical.ridge import _held_out_errors
from pmh_lightning.errors import PMHError, PMHWarning
from pmh_lightning.nuisance import Subspace

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(30, 5)) + 3
Y = X @ RANDOM.normal(size=5) + RANDOM.normal(size=30)
D = RANDOM.normal(size=(7, 5)) * [3, 1, 0.1, 0.1, 1] + 1
PAIRS = X[:7], X[:7] + D


def penalty(d, alpha, weight_times_rows, noise_power):
    ridge = (D.var(axis=0) + D.var(axis=0).mean() / 1000) ** noise_power
    return alpha * np.diag(ridge / np.median(ridge)) + weight_times_rows * d.T @ d / len(D)


def solved(x, y, matrix):
    centred = x - x.mean(axis=0)
    w = np.linalg.solve(centred.T @ centred + matrix, centred.T @ y)
    return w, y.mean() - x.mean(axis=0) @ w


@pytest.mark.filterwarnings("ignore::pmh_lightning.errors.PMHWarning", "ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("estimator", [MatchedRidge(), MatchedLogisticRegression(), NuisanceProjection()])
def test_it_passes_scikit_learns_checks(estimator):
    check_estimator(estimator)


def test_ridge_solves_the_normal_equations_and_without_a_weight_is_scikit_learns():
    model = MatchedRidge(2.0, 0.5, 0.7).fit(X, Y, pairs=PAIRS)
    w, b = solved(X, Y, penalty(D, 2.0, 0.5 * len(X), 0.7))
    np.testing.assert_allclose(model.predict(X), X @ w + b)
    np.testing.assert_allclose(MatchedRidge(2.0, 0.0, 0.0).fit(X, Y, pairs=PAIRS).coef_, Ridge(2.0).fit(X, Y).coef_)


def test_the_error_that_chooses_ridges_settings_is_that_of_refitting_without_each_row_and_each_pair():
    def fitted(row=(), pair=()):
        return solved(np.delete(X, row, 0), np.delete(Y, row), penalty(np.delete(D, pair, 0), 2.0, 0.5 * len(X), 0.7))

    misses = [X[i] @ w + b - Y[i] for i in range(len(X)) for w, b in [fitted(row=[i], pair=[])]]
    drifts = [D[i] @ fitted(row=[], pair=[i])[0] for i in range(len(D))]
    ((_, error),) = _held_out_errors(X, Y, Differences(D, True), 0.5, 0.7, 2.0)
    assert error == pytest.approx(np.mean(np.square(misses)) + np.mean(np.square(drifts)))


def test_logistic_regression_minimises_its_stated_loss():
    signs, matrix = np.sign(Y - np.median(Y)), penalty(D, 2.0, 0.05 * len(X), 0.7)
    best = minimize(lambda p: np.logaddexp(0, -signs * (X @ p[1:] + p[0])).sum() + p[1:] @ matrix @ p[1:] / 2, [0] * 6)
    model = MatchedLogisticRegression(2.0, 0.05, 0.7).fit(X, signs, pairs=PAIRS)
    np.testing.assert_allclose(model.decision_function(X), X @ best.x[1:] + best.x[0], atol=5e-3)


def test_a_subspace_is_the_same_nuisance_as_pairs_with_its_covariance():
    _, singular, basis = np.linalg.svd(D, full_matrices=False)
    nuisance = Subspace(torch.tensor(basis), torch.tensor(singular / len(D) ** 0.5))
    fits = [MatchedRidge(1.0, 2.0, 0.0).fit(X, Y, **given) for given in ({"pairs": PAIRS}, {"nuisance": nuisance})]
    np.testing.assert_allclose(fits[0].coef_, fits[1].coef_, rtol=1e-4)


def test_the_projection_makes_both_sides_of_new_pairs_equal_and_keeps_the_rest():
    directions = np.linalg.qr(RANDOM.normal(size=(5, 5)))[0]
    moved = X + RANDOM.normal(size=(30, 2)) @ directions[:2]
    projection = NuisanceProjection().fit(X, pairs=(X[:7], moved[:7]))
    np.testing.assert_allclose(projection.transform(moved), X @ directions[2:].T @ directions[2:], atol=1e-12)


def test_the_columns_of_paired_tables_are_found_by_name():
    pd = pytest.importorskip("pandas")
    x, first, second = (pd.DataFrame(values, columns=list("abcde")) for values in (X, *PAIRS))
    by_name = MatchedRidge().fit(x, Y, pairs=(first, second[list("edcba")]))
    np.testing.assert_allclose(by_name.coef_, MatchedRidge().fit(X, Y, pairs=PAIRS).coef_)


@pytest.mark.parametrize(
    ("estimator", "pairs", "message"),
    [
        (MatchedRidge(), (X, X), "shows no difference"),
        (MatchedRidge(), (X[:, :2], X[:, 2:4]), "it has 2 columns, and `X` has 5"),
        (MatchedRidge(), (X, X[:3]), "the sides have the shapes"),
        (MatchedRidge(weight=-1), PAIRS, "`weight`: got -1"),
        (NuisanceProjection(5), PAIRS, "at most 4 directions"),
    ],
)
def test_mistakes_are_named(estimator, pairs, message):
    with pytest.raises(PMHError, match=message):
        estimator.fit(X, Y, pairs=pairs)


def test_fitting_against_no_nuisance_warns():
    with pytest.warns(PMHWarning, match="matched to nothing"):
        MatchedRidge().fit(X, Y)
