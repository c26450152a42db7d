import numpy as np
import pytest
import torch
from sklearn.linear_model import RidgeClassifier

from pmh_lightning import estimate
from pmh_lightning.estimate.checks import warning_about
from pmh_lightning.nuisance import ByLayer, Isotropic, Nuisance, Subspace, Transform
from tests.estimate.test_rank import differences, from_differences
from tests.estimate.test_recovery import CLASS_MEANS, PLANTED, ROTATION, WIDTH, content, moved, shifted_content


def failed(outlook):
    return {check.name: check.status for check in outlook.checks if check.status in ("stop", "caution")}


def test_a_clear_nuisance_that_costs_no_skill_promises_no_gain_also_from_a_file():
    x, y = content(600)
    estimate.from_pairs((x, y), (moved(x, 0.1), y)).save("estimate.safetensors")
    outlook = estimate.preflight(Nuisance.load("estimate.safetensors"), (x, y), shifted=shifted_content(300))
    assert (failed(outlook), len(outlook.checks)) == ({"skill at stake": "caution"}, 9)
    assert outlook.recommendation.startswith("These checks cannot tell")
    values = np.linalg.eigvalsh(np.cov((moved(x, 0.1) - x).T))[::-1]
    every, kept = (line.get_ydata() for line in outlook.plot().axes[0].lines)
    assert (list(every) == pytest.approx(values, rel=0.25), len(kept)) == (True, 2)


def with_a_shortcut(count=1000):
    """The first column gives the class away until the nuisance drowns it. The next eight give it too, less clearly."""
    y, x = torch.arange(count) % 2, torch.randn(count, 30)
    x[:, 0], x[:, 1:9] = 0.3 * x[:, 0] + (y - 0.5), x[:, 1:9] + 1.2 * (y[:, None] - 0.5)
    return x, y, Subspace(torch.eye(30)[:1], 10.0)


def test_go_needs_an_estimate_and_labels_that_show_skill_to_win_back():
    x, y, nuisance = with_a_shortcut()
    found = estimate.from_pairs(x, shifted := x + nuisance.sample(x))
    outlook = estimate.preflight(found, (x, y))
    assert (outlook.status, outlook.headline[:3]) == ("pass", "Go:")
    plain, refitted = (RidgeClassifier().fit(rows[:750], y[:750]) for rows in (x, shifted))
    skills = [2 * m.score(rows[750:], y[750:]) - 1 for m, rows in ((refitted, shifted), (plain, shifted), (plain, x))]
    assert outlook["skill at stake"].value == pytest.approx((skills[0] - skills[1]) / skills[2], abs=0.12)
    assert failed(estimate.preflight(found)) == {"skill at stake": "caution"}
    given = estimate.preflight(nuisance, (x, y))
    assert (given.status, "given, not estimated" in given.recommendation) == ("caution", True)


def test_an_estimate_that_covers_little_is_stopped_only_if_nothing_is_at_stake():
    x, y, nuisance = with_a_shortcut()
    found = {}
    for name, basis in (("shortcut", nuisance.basis), ("idle", torch.eye(30)[-1:])):
        delta = Subspace(basis, 10.0).sample(x) + 5 * torch.randn_like(x) * (torch.arange(30) > 8)
        found[name] = failed(estimate.preflight(estimate.from_pairs(x, x + delta, rank=1), (x, y)))["coverage"]
    assert found == {"shortcut": "caution", "idle": "stop"}


def test_a_few_pairs_of_a_rich_shift_are_neither_stopped_nor_warned_of():
    found = from_differences(differences(30, [30.0, *(0.95**k for k in range(40))]))
    assert (len(found.basis), estimate.preflight(found).status, warning_about(found)) == (30, "caution", None)


def test_a_hand_written_change_is_not_told_to_be_estimated():
    x, y = content(600)
    along = Subspace((CLASS_MEANS[1] - CLASS_MEANS[0])[None], 1.0)
    written = estimate.preflight(Transform(lambda rows: rows + along.sample(rows)), (x, y))
    estimated = estimate.preflight(estimate.from_pairs(x, x + along.sample(x)), (x, y))
    assert (written.status, estimated.status) == ("stop", "stop")
    assert ["from pairs" in str(outlook) for outlook in (written, estimated)] == [False, True]


@pytest.mark.parametrize(("count", "width", "rank"), [(2000, 24, 4), (40, 40, None), (500, 3000, 8)])
def test_a_flat_spectrum_is_warned_of_and_is_stopped_if_its_halves_share_nothing(count, width, rank):
    found = estimate.from_pairs(torch.zeros(count, width), torch.randn(count, width), rank)
    outlook = estimate.preflight(found)
    assert warning_about(found) == f"Preflight: {outlook.recommendation}"
    assert outlook.status == ("stop" if outlook["stability"].value < 0.05 else "caution")
    assert width < 1000 or outlook.recommendation.startswith("Do not use matched PMH")
    assert count < 100 or outlook["eigengap"].value < 1.2


@pytest.mark.parametrize("estimator", [estimate.from_domains, lambda *rows: estimate.from_environments(list(rows))])
def test_two_samples_of_one_domain_are_rejected(estimator):
    assert estimate.preflight(estimator(torch.randn(500, 50), torch.randn(500, 50))).status == "stop"


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_too_few_samples_are_warned_of(count):
    x = content(count)[0]
    for found in (estimate.from_pairs(x, moved(x)), estimate.from_domains(content(100)[0], moved(x) + 1)):
        assert failed(estimate.preflight(found))["samples"] == "caution"
        assert "too few samples" in warning_about(found)
    assert count > 1 or estimate.from_pairs(x, moved(x)).eigengap == 1


def test_many_draws_on_one_row_are_one_sample():
    assert estimate.preflight(estimate.from_augmentation(content(1), PLANTED, draws=100))["samples"].value == 1


@pytest.mark.parametrize("regression", [False, True])
def test_a_nuisance_along_the_signal_is_rejected(regression):
    x, y = content(600)
    along = CLASS_MEANS[1] - CLASS_MEANS[0]
    found = estimate.from_pairs(x, x + Subspace(along[None], 1.0).sample(x))
    outlook = estimate.preflight(found, (x, x @ along if regression else y))
    assert failed(outlook).items() >= {"signal overlap": "stop", "label information lost": "caution"}.items()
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
    assert failed(estimate.preflight(PLANTED, (x, y), shifted=(other, (labels + 1) % 3)))["label conflict"] == "stop"


def test_nothing_is_promised_for_what_could_not_be_checked():
    assert estimate.preflight(Isotropic(0.1)).status == "not measured"


def test_each_layer_and_each_part_of_a_sum_is_checked():
    x = content(300)[0]
    good, flat = estimate.from_pairs(x, moved(x)), estimate.from_pairs(x, x + torch.randn_like(x), rank=3)
    assert failed(estimate.preflight(ByLayer({"a": good, "b": good + flat})))["b, part 2, eigengap"] == "caution"
