import pytest
import torch

from pmh_lightning.errors import PMHError
from pmh_lightning.estimate.signal import signal_directions


def test_classes_give_the_differences_of_their_means():
    x, y = torch.randn(30, 2, 3), torch.tensor([5, 7, 9] * 10)
    expected = torch.stack([x[y == label].mean(0) - x[y == 5].mean(0) for label in (7, 9)])
    torch.testing.assert_close(signal_directions(x, y), expected)


def test_real_targets_give_the_regression_weights():
    x, w = torch.randn(500, 4), torch.tensor([2.0, 0, -1, 0])
    torch.testing.assert_close(signal_directions(x, x @ w + 3)[0], w, atol=0.01, rtol=0)


def test_one_class_has_no_signal():
    with pytest.raises(PMHError, match="signal="):
        signal_directions(torch.randn(4, 2), torch.zeros(4, dtype=torch.int64))
