from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from safetensors.torch import save_file
from sklearn.covariance import LedoitWolf
from torch import nn

from pmh_lightning.adapters import Adapter, Features, Settings, damage, extract, fit
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import Isotropic
from tests.adapters.support import Encoder, classes_with_a_nuisance
from tests.support import weights

TRAIN, TEST = classes_with_a_nuisance(), classes_with_a_nuisance(seed=1)
QUICK = Settings(hidden=16, epochs=2, learning_rate=0.03, projections=32)
CPU = {"accelerator": "cpu"}


@pytest.mark.parametrize("method", ["linear", "markov_wasserstein", "wasserstein_correlation", "simclr", "hsic"])
def test_each_method_cuts_the_drift_of_new_rows_without_labels(method):
    adapter = fit(Features(TRAIN.clean, TRAIN.augmented), method, replace(QUICK, epochs=25))
    found = damage(adapter, TEST)
    assert found.drift < 0.4 * damage(nn.Identity(), TEST).drift
    if method in ("linear", "markov_wasserstein"):
        assert damage(adapter, TEST, lambda z: z[:, :3]).head_augmented > 0.95


def test_markov_wasserstein_undoes_what_no_linear_map_can():
    clean = torch.rand(256, 2) + 0.5
    features = Features(clean, -clean[None])
    adapter = fit(features, settings=replace(QUICK, epochs=50, batch_size=32, hidden=64))
    views, targets = torch.cat([clean, -clean]), torch.cat([clean, clean])
    inputs = nn.functional.pad(views, (0, 1), value=1)
    best_linear = inputs @ torch.linalg.lstsq(inputs, targets).solution
    assert (adapter(views) - targets).square().mean() < 0.2 * (best_linear - targets).square().mean()


def test_the_linear_adapter_solves_its_least_squares_problem():
    # Rows whose second moment is the shrunk covariance must stay, and the drift, at a weight of 3, must vanish.
    kept = torch.linalg.cholesky(torch.tensor(LedoitWolf().fit(TRAIN.clean.double()).covariance_)).T
    moves = (TRAIN.augmented - TRAIN.clean).flatten(0, 1).double() * (3 / 480) ** 0.5
    expected = torch.linalg.lstsq(torch.cat([kept, moves]), torch.cat([kept, 0 * moves])).solution.float()
    for rank in (None, 3):
        adapter = fit(TRAIN, "linear", Settings(weight=3, rank=rank))
        torch.testing.assert_close(adapter.linear.weight, expected.T, atol=1e-4, rtol=0)
        torch.testing.assert_close(adapter(TRAIN.clean).mean(0), TRAIN.clean.mean(0))


def test_the_linear_adapter_stays_bounded_with_fewer_rows_than_features():
    clean = torch.randn(2, 20, 70)
    train, test = (Features(rows, rows + torch.randn(3, 20, 70)) for rows in clean)
    assert damage(fit(train, "linear"), test).scale < 1


def test_a_direction_that_the_rank_misses_leaves_a_floor_of_drift():
    whole, missed = (damage(fit(TRAIN, "linear", Settings(weight=1e4, rank=rank)), TEST).drift for rank in (3, 2))
    assert whole < 0.01 < 0.5 < missed


def test_the_features_units_do_not_matter():
    moved = Features(100 * TRAIN.clean - 7, 100 * TRAIN.augmented - 7)
    found, expected = fit(moved, settings=QUICK)(100 * TEST.clean - 7), fit(TRAIN, settings=QUICK)(TEST.clean)
    torch.testing.assert_close((found + 7) / 100, expected, atol=2e-3, rtol=0)


def test_the_correlation_can_reduce_the_width():
    adapter = fit(TRAIN, "wasserstein_correlation", replace(QUICK, width=3, epochs=25))
    found = damage(adapter, TEST)
    assert adapter(TEST.clean).shape == (240, 3)
    assert found.distortion < 0.3
    assert found.drift < 0.5 * damage(nn.Identity(), TEST).drift


def test_the_seed_alone_decides_the_weights(monkeypatch):
    first = fit(TRAIN, "wasserstein_correlation", QUICK, trainer=CPU)
    monkeypatch.setenv("PL_GLOBAL_SEED", "3")
    again, other = (fit(TRAIN, "wasserstein_correlation", QUICK, seed=seed, trainer=CPU) for seed in (0, 1))
    assert torch.equal(weights(again), weights(first))
    assert not torch.equal(weights(other), weights(first))
    assert not list(Path().iterdir())


def test_two_processes_give_the_weights_of_one_on_the_joined_batch():
    settings = replace(QUICK, epochs=4, batch_size=240)
    two = CPU | {"devices": 2, "strategy": DDPStrategy(start_method="fork")}
    found = fit(TRAIN, settings=replace(settings, batch_size=120), trainer=two)
    expected = fit(TRAIN, settings=settings, trainer=CPU)
    torch.testing.assert_close(found(TEST.augmented), expected(TEST.augmented), atol=1e-3, rtol=0)
    assert (found(TEST.augmented) - TEST.augmented).abs().mean() > 0.05


@pytest.mark.parametrize("method", ["wasserstein_correlation", "simclr", "hsic"])
def test_a_last_batch_of_one_row_and_mixed_precision_do_no_harm(method):
    options = CPU | {"precision": "bf16-mixed"}
    adapter = fit(TRAIN[:9], method, replace(QUICK, batch_size=8), trainer=options)
    assert damage(adapter, TEST).drift < damage(nn.Identity(), TEST).drift


@pytest.mark.parametrize(("method", "width"), [("linear", None), ("hsic", 3)])
def test_a_saved_adapter_composes_with_its_encoder_and_exports(method, width):
    encoder, x = Encoder().eval(), torch.randn(30, 6)
    features = extract(encoder, x, Isotropic(0.3), cache=None, progress=False)
    adapter = fit(features, method, replace(QUICK, width=width))
    adapter.save("new/adapter.safetensors")
    model = Adapter.load("new/adapter.safetensors").after(encoder)
    encoder.forward = encoder.layers.forward  # without the count, which a graph cannot hold
    exported = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    torch.testing.assert_close(exported.module()(x[:7]), adapter(features.clean[:7]))
    with pytest.raises(PMHError, match="takes 8 features, and got 6"):
        adapter(x)


def test_other_files_are_refused():
    Isotropic(0.1).save("nuisance")
    save_file({}, "newer", {"kind": "pmh-lightning adapter", "format": "2"})
    Adapter(4, 2).save("cut")
    Path("cut").write_bytes(Path("cut").read_bytes()[:-4])
    for name, message in {
        "nuisance": "no adapter",
        "newer": "newer",
        "cut": "cannot be",
        "absent": "cannot be",
    }.items():
        with pytest.raises(PMHError, match=message):
            Adapter.load(name)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit(TRAIN.clean), "Give what `extract"),
        (lambda: fit(TRAIN, "simclear"), "Did you mean 'simclr'"),
        (lambda: fit(TRAIN, settings={"epochs": 1}), r"Give a Settings"),
        (lambda: fit(TRAIN, settings=Settings(width=3)), "keeps the encoder's width"),
        (lambda: fit(TRAIN, "hsic", Settings(width=9)), "only 8 features"),
        (lambda: fit(TRAIN, trainer={"device": 1}), "`trainer`: .*'device'"),
        (lambda: fit(TRAIN, settings=replace(QUICK, learning_rate=1e30)), "diverged"),
        (lambda: fit(Features(TRAIN.clean, TRAIN.clean[None])), "does not move them"),
        (lambda: fit(TRAIN[:1]), "all samples are alike"),
        (lambda: Settings(epochs=0.5), "whole number"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(PMHError, match=message):
        call()
