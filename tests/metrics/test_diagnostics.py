"""The metrics beyond TDI and drift, each against a closed form or another implementation."""

import math

import lightning as L
import numpy as np
import pytest
import torch
from scipy.spatial import distance
from torch import nn
from torchmetrics import MetricCollection

from pmh_lightning import metrics
from pmh_lightning.errors import PMHError
from pmh_lightning.metrics import functional
from tests.support import Net, batches, rows, trainer, wobble
from tests.test_distributed import from_each_rank, two_processes


def test_the_path_length_ratio_is_one_for_a_curve_of_unit_speed_whose_ends_are_nearer():
    def circle(x):
        return torch.cat([x.cos(), x.sin()], dim=1)

    x, delta = torch.randn(5, 1), torch.tensor([[3.0], [-3], [3], [0], [3]])
    assert functional.path_length_ratio(circle, x, delta, 200).item() == pytest.approx(1, abs=1e-3)
    assert functional.path_length_ratio(circle, x, delta, 1).item() == pytest.approx((2 * math.sin(1.5) / 3) ** 2)


def test_nuisance_to_signal_of_a_linear_map_is_the_ratio_of_its_squared_gains():
    gains, x, z = torch.tensor([0.5, 4.0]), torch.randn(50, 2), torch.randn(50, 1)
    moved = [(x + z * axis) * gains for axis in torch.eye(2)]
    assert functional.nuisance_to_signal(x * gains, *moved).item() == pytest.approx(1 / 64, rel=1e-4)


def test_the_blind_spot_ratio_is_that_of_scipys_cosine_distances():
    first, second, same = torch.randn(30, 8), torch.randn(30, 8), torch.arange(30) % 3 == 0
    second[same] = first[same] + 0.3 * second[same]
    found = np.array(list(map(distance.cosine, first.numpy(), second.numpy())))
    expected = found[same].mean() / found[~same].mean()
    assert functional.blind_spot_ratio(first, second, same).item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("widths", [(4, 7), (60, 50)])
def test_cka_is_the_normalised_hsic_of_centred_gram_matrices_far_from_the_origin_too(widths):
    a = torch.randn(40, widths[0])
    b = torch.tanh(a @ torch.randn(*widths)) + 1000
    centring = np.eye(40) - 1 / 40
    k, l = (centring @ (x.double() @ x.double().T).numpy() @ centring for x in (a, b))  # noqa: E741
    expected = np.trace(k @ l) / np.sqrt(np.trace(k @ k) * np.trace(l @ l))
    metric = metrics.LinearCKA()
    for pair in zip(a.split(7), b.split(7), strict=True):
        metric.update(*pair)
    assert [functional.linear_cka(a, b).item(), metric.compute().item()] == pytest.approx([expected] * 2, rel=1e-5)


def test_saliency_stability_is_the_cosine_of_the_clean_predictions_gradients():
    net, x = Net(), rows()[0]
    chosen = net(x).argmax(1)
    maps = [torch.func.vmap(torch.func.jacrev(net))(z)[torch.arange(32), chosen].abs() for z in (x, 3 * wobble(x))]
    expected = torch.cosine_similarity(*maps).mean().item()
    assert functional.saliency_stability(net, x, 3 * wobble(x) - x).item() == pytest.approx(expected, rel=1e-5)


def test_the_normalised_layout_tdi_takes_each_classs_root_mean_square_distance():
    x, y = rows(40)
    unit = nn.functional.normalize(x).numpy()
    within = np.mean([np.sqrt(np.mean(distance.pdist(unit[y == c]) ** 2)) for c in range(3)])
    expected = within / distance.pdist([unit[y == c].mean(0) for c in range(3)]).mean()
    assert metrics.LayoutTDI(normalize=True)(x, y).item() == pytest.approx(expected, rel=1e-5)


def collection():
    options = {"JacobianNorm": {"probes": 4}, "JacobianAnisotropy": {"probes": 4}}  # fewer than the features
    return MetricCollection({name: getattr(metrics, name)(**options.get(name, {})) for name in metrics.__all__})


def update(together, x, y, net):
    with torch.no_grad():
        clean, perturbed, other = (net.backbone(z) for z in (x, wobble(x), x + 0.3))
    features = {"clean": clean, "perturbed": perturbed, "along_signal": other, "features": clean, "labels": y}
    pairs = {"first": clean, "second": perturbed, "same_meaning": y == 0}
    together.update(encoder=net.backbone, model=net, x=x, delta=wobble(x) - x, **features, **pairs)


def of_all_rows(dtype=torch.float32):
    together, (x, y) = collection(), rows()
    update(together.to(dtype), x.to(dtype), y, Net().to(dtype))
    return together


def test_all_share_one_collection_add_up_over_batches_and_plot():
    together, whole = collection(), of_all_rows()
    for batch in zip(*(column.split(10) for column in rows()), strict=True):
        update(together, *batch, Net())
    torch.testing.assert_close(together.compute(), whole.compute())
    for name, metric in together.items():
        assert metric.plot()[1].lines[0].get_ydata() == pytest.approx(whole[name].compute().item(), rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_gives_nearly_the_same(dtype):
    torch.testing.assert_close(of_all_rows(dtype).compute(), of_all_rows().compute(), rtol=0.1, atol=0)


class Measures(L.LightningModule):
    def __init__(self, rows_on_rank_0):
        super().__init__()
        self.net, self.together, self.rows_on_rank_0 = Net(), collection(), rows_on_rank_0

    def test_step(self, batch):
        x, y = (column.tensor_split([self.rows_on_rank_0])[self.global_rank] for column in batch)
        if len(x):
            update(self.together, x, y, self.net)
        torch.save(self.together.compute(), f"together-{self.global_rank}.pt")


@pytest.mark.parametrize("rows_on_rank_0", [11, 32])
def test_two_processes_give_the_values_of_one(rows_on_rank_0):
    trainer(use_distributed_sampler=False, **two_processes()).test(
        Measures(rows_on_rank_0), batches(rows()), verbose=False
    )
    for found in from_each_rank("together"):
        torch.testing.assert_close(found, of_all_rows().compute())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: functional.linear_cka(torch.ones(3, 2), torch.ones(4, 2)), "the same samples"),
        (lambda: metrics.LinearCKA().update(torch.ones(3, 5000), torch.ones(3, 5000)), "Pool the features"),
        (lambda: functional.blind_spot_ratio(torch.ones(3, 2), torch.ones(3, 2), torch.ones(2)), "one for each"),
        (lambda: functional.path_length_ratio(torch.neg, torch.ones(3, 2), torch.ones(2)), "`delta`: its shape"),
    ],
)
def test_mismatched_arguments_are_named(call, message):
    with pytest.raises(PMHError, match=message):
        call()
