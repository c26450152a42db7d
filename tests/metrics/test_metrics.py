import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist
from sklearn.preprocessing import normalize
from torchmetrics import MetricCollection

from pmh_lightning.errors import PMHError
from pmh_lightning.metrics import TDI, Drift, LayoutTDI, functional


def numpy_tdi(a, b):
    return float(((b - a) ** 2).sum() / (a**2).sum())


def numpy_drift(a, b):
    a, b = (normalize(np.asarray(x).reshape(len(x), -1)) for x in (a, b))
    return np.linalg.norm(a - b, axis=1).mean()


def scipy_layout(features, labels):
    classes = [features[labels == label].double().numpy() for label in labels.unique()]
    return np.concatenate([pdist(rows) for rows in classes]).mean() / pdist([rows.mean(0) for rows in classes]).mean()


@pytest.mark.parametrize(
    ("kind", "function", "oracle"), [(TDI, functional.tdi, numpy_tdi), (Drift, functional.drift, numpy_drift)]
)
@given(cuts=st.lists(st.integers(0, 20), max_size=4))
def test_movement_is_the_mean_over_layers_however_the_rows_are_batched(kind, function, oracle, cuts):
    clean = [torch.randn(20, 3, 2), 50 * torch.randn(20, 5)]
    perturbed = [layer + torch.randn_like(layer) for layer in clean]
    expected = np.mean([oracle(a, b) for a, b in zip(clean, perturbed, strict=True)])
    metric = kind()
    for part in torch.arange(20).tensor_split(sorted(cuts)):
        metric.update([layer[part] for layer in clean], [layer[part] for layer in perturbed])
    assert metric.compute() == pytest.approx(expected, rel=1e-5)
    assert function(clean, perturbed) == pytest.approx(expected, rel=1e-5)
    assert sum(cells.numel() for cells in metric.cells) == 4


@pytest.mark.parametrize("names", [[0, 1, 2, 3], [-1, 2**40, 2**40 + 1, 2**62]])
def test_layout_agrees_with_scipy_far_from_the_origin_and_for_any_class_numbers(names):
    index = torch.cat([torch.zeros(1100), torch.ones(40), torch.full((9,), 2), torch.full((1,), 3)]).long()
    features, labels = 1000 + torch.randn(1150, 5) + index[:, None], torch.tensor(names)[index]
    metric = LayoutTDI()
    for part in torch.randperm(1150).split(400):
        metric.update(features[part], labels[part])
    assert metric.compute() == pytest.approx(scipy_layout(features, labels), rel=1e-3)
    assert functional.layout_tdi(features, labels) == pytest.approx(scipy_layout(features, labels), rel=1e-3)


def test_layout_of_one_class_is_nan():
    assert functional.layout_tdi(torch.randn(4, 2), torch.zeros(4, dtype=torch.int64)).isnan()


def test_calling_a_collection_gives_the_batch_value_and_accumulates():
    clean, perturbed = torch.randn(2, 10, 4)
    metrics = MetricCollection([TDI(), Drift()])
    metrics(clean[:6], perturbed[:6])
    assert metrics(clean[6:], perturbed[6:])["TDI"] == pytest.approx(numpy_tdi(clean[6:], perturbed[6:]))
    assert metrics.compute()["Drift"] == pytest.approx(numpy_drift(clean, perturbed))
    assert metrics.compute()["TDI"] == pytest.approx(numpy_tdi(clean, perturbed))


def test_half_precision_features_do_not_overflow():
    clean = torch.full((100, 100), 300.0, dtype=torch.float16)
    assert TDI()(clean, clean + 3) == pytest.approx(1e-4)


def test_mismatched_input_is_named():
    with pytest.raises(PMHError, match=r"\[\(2, 3\)\] and `perturbed` has \[\(2, 1\)\]"):
        TDI().update(torch.ones(2, 3), torch.ones(2, 1))
    with pytest.raises(PMHError, match="one integer class"):
        LayoutTDI().update(torch.ones(2, 3), torch.ones(2))
    metric = Drift()
    metric.update(torch.ones(2, 3), torch.ones(2, 3))
    with pytest.raises(PMHError, match="other layers"):
        metric.update([torch.ones(2, 3)] * 2, [torch.ones(2, 3)] * 2)


def test_metrics_that_agree_after_one_update_keep_their_own_states_in_a_collection():
    together, x = MetricCollection({"drift": Drift(), "tdi": TDI()}), torch.eye(2)
    together.update(x, x)
    together.update(x, 3 * x)
    assert {name: float(value) for name, value in together.compute().items()} == {"drift": 0, "tdi": 2}
