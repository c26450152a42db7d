import pytest
import torch
from scipy.spatial.distance import pdist

from pmh_lightning.metrics.functional import layout
from pmh_lightning.study.running import callbacks
from tests.study.test_study import run
from tests.support import Net, fit, rows


def test_a_large_class_is_sampled_and_gives_nearly_the_layout_of_all_its_rows(monkeypatch):
    x, y = rows(200)
    features = fit(Net()).backbone(x).detach()
    classes = [features[y == label] for label in y.unique()]
    within = torch.cat([torch.tensor(pdist(own)) for own in classes]).mean()
    expected = float(within / pdist(torch.stack([own.mean(dim=0) for own in classes])).mean())

    sizes, sums = [], layout._distance_sums
    monkeypatch.setattr(layout, "_distance_sums", lambda rows: sizes.append(len(rows)) or sums(rows))
    monkeypatch.setattr(callbacks, "_MOST_ROWS_OF_A_CLASS", 60)
    assert run(arms=["erm"], seeds=1).runs[0].metrics["layout_tdi"] == pytest.approx(expected, rel=0.2)
    assert sizes[-4:-1] == [min(len(own), 60) for own in classes] != [len(own) for own in classes]
