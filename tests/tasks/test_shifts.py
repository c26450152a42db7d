import pytest
import torch
from pmh_tasks.digits.data import DigitsData
from pmh_tasks.digits.model import DigitsMLP

from pmh_lightning import GeometryMonitor
from pmh_lightning.bases.data import Shifted
from tests.support import trainer


def noisy(item):
    return item[0] + torch.randn_like(item[0]), item[1]


class WithNoise(DigitsData):
    def shifted(self, dataset):
        return {"noise": Shifted(dataset, noisy)}


def test_each_shift_is_scored_under_its_name_but_not_while_training():
    model, data, runner = DigitsMLP(), WithNoise(), trainer(GeometryMonitor())
    runner.fit(model, data)
    assert "val/accuracy" in runner.callback_metrics
    assert "val/accuracy/noise" not in runner.callback_metrics
    logged = runner.test(model, data, verbose=False)[0]
    for name, dataset in (("test/accuracy", data.test_set), ("test/accuracy/noise", Shifted(data.test_set, noisy))):
        x, y = map(torch.stack, zip(*(dataset[index] for index in range(450)), strict=True))
        assert logged[name] == pytest.approx((model(x).argmax(1) == y).float().mean().item())
    assert logged["test/drift/noise"] != logged["test/drift/clean"]
