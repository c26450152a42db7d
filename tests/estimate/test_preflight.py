import numpy as np
import pytest
import torch

from pmh_lightning import estimate
from pmh_lightning.nuisance import ByLayer, Isotropic, Nuisance, Subspace
from tests.estimate.test_recovery import CLASS_MEANS, PLANTED, ROTATION, WIDTH, content, moved, shifted_content


def failed(outlook):
    return {check.name: check.status for check in outlook.checks if check.status in ("stop", "caution")}


def test_a_clear_nuisance_beside_the_signal_passes_every_check_also_from_a_file():
    x, y = content(600)
    estimate.from_pairs((x, y), (moved(x, 0.1), y)).save("estimate.safetensors")
    outlook = estimate.preflight(Nuisance.load("estimate.safetensors"), (x, y), shifted=shifted_content(300))
    assert [check.status for check in outlook.checks] == ["pass"] * 8
    assert outlook.recommendation == "Nothing speaks against matched PMH."
    values = np.linalg.eigvalsh(np.cov((moved(x, 0.1) - x).T))[::-1]
    every, kept = (line.get_ydata() for line in outlook.plot().axes[0].lines)
    assert (list(every) == pytest.approx(values, rel=0.25), len(kept)) == (True, 2)


@pytest.mark.parametrize(
    ("count", "width", "rank"), [(2000, 24, None), (40, 40, None), (500, 3000, 8), (2000, 3, None)]
)
def test_a_flat_spectrum_is_rejected(count, width, rank):
    outlook = estimate.preflight(estimate.from_pairs(torch.zeros(count, width), torch.randn(count, width), rank))
    assert outlook.status == "stop"
    assert outlook.recommendation.startswith("Do not use matched PMH")
    assert count < 100 or outlook["eigengap"].value < 1.2


@pytest.mark.parametrize("estimator", [estimate.from_domains, lambda *rows: estimate.from_environments(list(rows))])
def test_two_samples_of_one_domain_are_rejected(estimator):
    assert estimate.preflight(estimator(torch.randn(500, 50), torch.randn(500, 50))).status == "stop"


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_too_few_samples_are_rejected(count):
    x = content(count)[0]
    for found in (estimate.from_pairs(x, moved(x)), estimate.from_domains(content(100)[0], moved(x) + 1)):
        assert failed(estimate.preflight(found))["samples"] == "stop"
    assert count > 1 or estimate.from_pairs(x, moved(x)).eigengap == 1


def test_many_draws_on_one_row_are_one_sample():
    assert estimate.preflight(estimate.from_augmentation(content(1), PLANTED, draws=100))["samples"].value == 1


@pytest.mark.parametrize("regression", [False, True])
def test_a_nuisance_along_the_signal_is_rejected(regression):
    x, y = content(600)
    along = CLASS_MEANS[1] - CLASS_MEANS[0]
    found = estimate.from_pairs(x, x + Subspace(along[None], 1.0).sample(x))
    outlook = estimate.preflight(found, (x, x @ along if regression else y))
    assert failed(outlook) == {"signal overlap": "stop", "label information lost": "caution"}
    assert outlook["signal overlap"].value > 0.95


def test_overlap_is_the_squared_cosine_above_chance():
    x = torch.randn(4000, WIDTH)
    tilted = Subspace((0.8 * ROTATION[0] + 0.6 * ROTATION[1])[None], 1.0)
    found = estimate.preflight(tilted, (x, x @ ROTATION[0]))["signal overlap"].value
    assert found == pytest.approx((0.64 - 1 / WIDTH) / (1 - 1 / WIDTH), abs=0.01)


def test_coverage_is_the_share_of_the_energy_in_the_directions_kept():
    x = content(3000)[0]
    outlook = estimate.preflight(estimate.from_pairs(x, moved(x), rank=1))
    assert outlook["coverage"].value == pytest.approx(9 / 13, abs=0.02)
    assert failed(outlook) == {"coverage": "caution"}


def test_coverage_and_stability_are_of_held_out_rows():
    """In the sample itself, the top 10 of 40 random rows hold over a quarter of the energy."""
    outlook = estimate.preflight(estimate.from_pairs(torch.zeros(40, 500), torch.randn(40, 500), rank=10))
    assert outlook["coverage"].value == pytest.approx(10 / 500, abs=0.01)
    assert outlook["stability"].value < 0.05


def test_a_shift_that_changes_labels_is_rejected_from_pairs_and_from_domains():
    x, y = content(600)
    relabelled = estimate.preflight(
        estimate.from_pairs((x, y), (moved(x), torch.where(torch.arange(600) < 60, y + 1, y)))
    )
    assert (relabelled["relabelled pairs"].value, relabelled.status) == (pytest.approx(0.1), "stop")
    other, labels = content(600)
    assert failed(estimate.preflight(PLANTED, (x, y), shifted=(other, (labels + 1) % 3))) == {"label conflict": "stop"}


def test_nothing_is_promised_for_what_could_not_be_checked():
    assert estimate.preflight(Isotropic(0.1)).status == "not measured"


def test_each_layer_and_each_part_of_a_sum_is_checked():
    x = content(300)[0]
    good, flat = estimate.from_pairs(x, moved(x)), estimate.from_pairs(x, x + torch.randn_like(x), rank=3)
    assert failed(estimate.preflight(ByLayer({"a": good, "b": good + flat})))["b, part 2, eigengap"] == "stop"
