import pytest
import torch
from scipy.spatial.distance import pdist

from pmh_lightning.metrics import Drift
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


def test_drift_is_measured_on_evenly_spaced_batches_of_a_large_set(monkeypatch):
    whole = run(arms=["erm"], seeds=1).runs[0].metrics
    measured, update = [], Drift.update
    monkeypatch.setattr(Drift, "update", lambda self, *layers: measured.append(layers[0][-1]) or update(self, *layers))
    monkeypatch.setattr(callbacks, "_FEWEST_PERTURBED_ROWS", 128)
    sampled = run(arms=["erm"], seeds=1, out="sampled").runs[0].metrics

    batches = fit(Net()).backbone(rows(200)[0]).detach().split(64)
    torch.testing.assert_close(measured[-2:], [batches[0], batches[2]])
    assert whole["drift"] != sampled["drift"] == pytest.approx(whole["drift"], rel=0.3)
    assert sampled["layout_tdi"] == whole["layout_tdi"]
