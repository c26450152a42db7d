import pytest
import torch

from pmh_lightning.nuisance import InPixels, Isotropic, Subspace, Transform
from pmh_lightning.nuisance.controls import nuisance_for_arm
from tests.support import wobble

X = torch.randn(20_000, 2, 6, generator=torch.Generator().manual_seed(0))
SIGNAL = torch.tensor([[1.0] + [0] * 11, [1.0, 2] + [0] * 10, [2.0, 2] + [0] * 10]).view(3, 2, 6)
SLANTED = Subspace(torch.randn(3, 2, 6, generator=torch.Generator().manual_seed(1)), [1.0, 0.5, 0.2])
NUISANCES = [Isotropic(0.3), SLANTED, Transform(wobble)]


def draw(arm, nuisance, seed=0):
    return (
        nuisance_for_arm(arm, nuisance, seed, Subspace(SIGNAL, 1.0))
        .sample(X, torch.Generator().manual_seed(2))
        .flatten(1)
    )


@pytest.mark.parametrize("arm", ["augment", "isotropic", "wrong", "signal"])
@pytest.mark.parametrize("nuisance", NUISANCES)
def test_every_arm_has_the_energy_of_the_nuisance(arm, nuisance):
    assert draw(arm, nuisance).square().sum() == pytest.approx(
        draw("matched", nuisance).square().sum().item(), rel=0.03
    )


@pytest.mark.parametrize("nuisance", NUISANCES)
def test_the_signal_arm_stays_in_the_span_of_the_signal(nuisance):
    delta = draw("signal", nuisance)
    assert delta[:, 2:].abs().max() < 1e-5
    assert delta[:, 0].var() == pytest.approx(delta[:, 1].var().item(), rel=0.05)


@pytest.mark.parametrize("nuisance", NUISANCES)
def test_the_isotropic_arm_prefers_no_direction(nuisance):
    spectrum = torch.linalg.eigvalsh(draw("isotropic", nuisance).T.cov())
    assert spectrum.max() / spectrum.min() < 1.15


def test_the_wrong_subspace_has_the_same_spectrum_and_is_fixed_by_the_seed():
    real, wrong = (draw(arm, SLANTED).T.cov() for arm in ("matched", "wrong"))
    torch.testing.assert_close(torch.linalg.eigvalsh(wrong), torch.linalg.eigvalsh(real), rtol=0.05, atol=1e-3)
    assert (real - wrong).norm() > 0.5 * real.norm()
    assert torch.equal(draw("wrong", SLANTED), draw("wrong", SLANTED))
    assert not torch.equal(draw("wrong", SLANTED), draw("wrong", SLANTED, seed=1))


def test_the_controls_of_a_transform_keep_the_length_of_each_row():
    real = draw("matched", Transform(wobble))
    torch.testing.assert_close(draw("isotropic", Transform(wobble)).norm(dim=1), real.norm(dim=1))
    signed_permutation = torch.linalg.lstsq(real, draw("wrong", Transform(wobble))).solution.round()
    torch.testing.assert_close(real @ signed_permutation, draw("wrong", Transform(wobble)))
    assert torch.equal(signed_permutation @ signed_permutation.T, torch.eye(12))
    assert signed_permutation.min() == -1


def test_in_pixels_the_energy_is_matched_in_pixels_and_the_signal_keeps_its_direction():
    std = torch.tensor([[0.1], [1.0]])
    signal = torch.ones(1, 2, 6)
    control = nuisance_for_arm("signal", InPixels(Isotropic(0.3), mean=0.5, std=std), 0, Subspace(signal, 1.0))
    delta = control.sample(X)
    assert (delta * std).square().mean() == pytest.approx(0.09, rel=0.03)
    torch.testing.assert_close(delta, delta[:, :1, :1].expand_as(delta))
