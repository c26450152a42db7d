import numpy as np
import pytest
from scipy import stats
from torch.utils.data import DataLoader, TensorDataset

from pmh_lightning.errors import PMHError
from pmh_lightning.study import Tuning
from tests.study.test_study import accuracy, run
from tests.support import Net, fit, rows

X, Y = rows(120)
FOLD_OF = np.arange(120) % 4


def split(fold):
    return tuple(DataLoader(TensorDataset(X[kept], Y[kept]), 10) for kept in (fold != FOLD_OF, fold == FOLD_OF))


def test_each_seed_takes_the_next_fold_and_the_interval_allows_for_their_overlap():
    result = run(data=split, folds=4, seeds=None, pmh={"fraction": 1})
    plain = [accuracy(fit(Net(), data=split(k)[0]), X[k == FOLD_OF], Y[k == FOLD_OF]) for k in range(4)]
    assert list(result.values("clean")["erm"].values()) == pytest.approx(plain)
    gains = np.subtract(*(list(result.values("shifted")[arm].values()) for arm in ("matched", "erm")))
    corrected_error = np.sqrt((1 / 4 + 30 / 90) * gains.var(ddof=1))  # Nadeau and Bengio, 2003
    found = result.verdicts["score"].differences["erm"]
    assert corrected_error > 0
    assert found.half_width == pytest.approx(stats.t.ppf(0.975, 3) * corrected_error)
    with pytest.raises(PMHError, match="folds was 4 and is now 5"):
        run(data=split, folds=5, pmh={"fraction": 1})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 4}, "give it an argument `fold`"),
        ({"folds": 2, "data": split}, "needs 3 folds or more"),
        ({"folds": 4, "data": split, "tune": Tuning()}, "cannot be combined with `tune`"),
    ],
)
def test_folds_that_cannot_work_are_refused(options, message):
    with pytest.raises(PMHError, match=message):
        run(**options)
