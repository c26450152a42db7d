import random

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import InPixels, Isotropic, Subspace, Transform


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def test_isotropic_noise_has_covariance_sigma_squared_times_the_identity():
    delta = Isotropic(0.5).sample(torch.zeros(40_000, 4), seeded())
    torch.testing.assert_close(delta.T.cov(), 0.25 * torch.eye(4), atol=0.01, rtol=0)


def test_a_subspace_has_the_covariance_of_its_rows_even_if_they_are_not_orthonormal():
    basis, sigma = torch.tensor([[1.0, 1, 0, 0], [0, 2, 1, 0]]), torch.tensor([0.5, 0.2])
    delta = Subspace(basis, sigma).sample(torch.zeros(40_000, 2, 2), seeded())
    torch.testing.assert_close(delta.flatten(1).T.cov(), basis.T @ sigma.square().diag() @ basis, atol=0.01, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("nuisance", [Isotropic(1), Subspace(torch.eye(4), 1), InPixels(Isotropic(1), clamp=(0, 1))])
def test_noise_takes_the_dtype_of_the_input_even_under_autocast(nuisance, dtype):
    with torch.autocast("cpu"):
        assert nuisance.sample(torch.zeros(2, 4, dtype=dtype), seeded()).dtype == dtype


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Isotropic(-0.1), "`sigma`: got -0.1, but it must be a finite number of 0 or more"),
        (lambda: Isotropic(float("nan")), "`sigma`: got nan"),
        (lambda: Subspace(torch.eye(3), [1, -1, 1]), "`sigma`: .* 0 or more"),
        (lambda: Subspace(torch.eye(3), [1, 1]), "the basis has 3 directions. Give one number, or 3"),
        (lambda: Subspace(torch.ones(3), 1), r"basis\[None\]"),
        (lambda: Subspace(torch.full((1, 3), torch.nan), 1), "NaN"),
        (lambda: Subspace(torch.ones(2, 5), 1).sample(torch.ones(1, 2, 3)), r"Valid shapes: \(2, 2, 3\) or \(2, 6\)"),
        (lambda: Subspace(torch.ones(2, 4, 4, 3), 1).sample(torch.ones(1, 3, 4, 4)), r"shape \(3, 4, 4\)"),
        (lambda: Transform(lambda x: x[:, :1]).sample(torch.ones(2, 3)), r"\(2, 3\) into shape \(2, 1\)"),
        (lambda: InPixels(Isotropic(1), std=0), "std"),
        (lambda: InPixels(Isotropic(1), clamp=(1, 0)), "lowest, highest"),
        (lambda: InPixels(Isotropic(1), mean=[0, 0]).check(torch.ones(1, 3, 2, 2)), "Give one number, or 3"),
        (
            lambda: InPixels(Isotropic(1), clamp=(0, 1)).check(torch.randn(9, 9)),
            "`mean` and `std` that the images were",
        ),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(PMHError, match=message):
        make()


def test_a_saved_subspace_loads_whole(tmp_path):
    saved = Subspace(torch.randn(2, 3, 4), [0.5, 0.1], eigengap=float("inf"))
    saved.save(tmp_path / "new folder" / "light.safetensors")
    loaded = Subspace.load(tmp_path / "new folder" / "light.safetensors")
    assert torch.equal(loaded.basis, saved.basis)
    assert torch.equal(loaded.sigma, saved.sigma)
    assert loaded.eigengap == float("inf")


def test_files_that_are_no_subspace_or_a_newer_one_are_refused(tmp_path):
    save_file({"a": torch.ones(1)}, tmp_path / "other")
    save_file({"a": torch.ones(1)}, tmp_path / "newer", {"kind": "pmh-lightning subspace", "format": "2"})
    (tmp_path / "text").write_text("not tensors")
    for name, message in [("other", "no nuisance"), ("newer", "newer"), ("text", "cannot be"), ("gone", "cannot be")]:
        with pytest.raises(PMHError, match=message):
            Subspace.load(tmp_path / name)


def test_a_transform_is_seeded_by_our_generator_and_leaves_the_global_ones_alone():
    nuisance = Transform(lambda x: x.add_(torch.rand(1) + random.random() + np.random.rand()))
    x, generator = torch.zeros(1, 1), seeded()
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    first, second = nuisance.sample(x, generator), nuisance.sample(x, generator)
    assert first != second
    assert first == nuisance.sample(x, seeded())
    assert x == 0
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()
    assert np.array_equal(before[2], np.random.get_state()[1])


@pytest.mark.parametrize(("per_row", "distinct"), [(False, 1), (True, 5)])
def test_a_torchvision_transform_can_draw_for_each_row(per_row, distinct):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    nuisance = Transform(v2.ColorJitter(brightness=0.5), per_row=per_row)
    assert len(nuisance.sample(torch.full((5, 3, 2, 2), 0.5), seeded()).unique()) == distinct


def test_pixel_noise_equals_denormalising_adding_clamping_and_normalising_by_hand():
    mean, std = torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.2, 0.3, 0.1])
    pixels = torch.rand(4, 3, 5, 5)
    noisy = (pixels + 0.3 * torch.randn(pixels.shape, generator=seeded())).clamp(0, 1)
    x, expected = ((images - mean[:, None, None]) / std[:, None, None] for images in (pixels, noisy))
    nuisance = InPixels(Isotropic(0.3), mean=mean, std=std, clamp=(0, 1))
    torch.testing.assert_close(x + nuisance.sample(x, seeded()), expected)


def test_clamping_does_not_move_a_clean_value_that_is_out_of_range():
    assert not InPixels(Isotropic(0), clamp=(0, 1)).sample(torch.tensor([[-1.0, 2.0]])).any()
