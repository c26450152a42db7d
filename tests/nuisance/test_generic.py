"""``PMHCallback()``, with no nuisance."""

from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from matplotlib.image import imread
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional as F

from pmh_lightning import PMHCallback
from pmh_lightning.nuisance import Generic, ImageMixture, Nuisance, ScaledNoise
from pmh_lightning.nuisance.generic import _sharpened_or_smeared
from tests.support import Net, assert_same_training, batches, fit


def seeded():
    return torch.Generator().manual_seed(1)


IMAGES = torch.rand(8, 3, 16, 16, generator=seeded())


def test_the_mixture_changes_normalised_images_as_it_does_their_pixels_and_keeps_their_range():
    mean, std = torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1), torch.tensor([0.2, 0.3, 0.1]).view(3, 1, 1)
    delta = ImageMixture().sample(IMAGES, seeded())
    torch.testing.assert_close(ImageMixture().sample((IMAGES - mean) / std, seeded()) * std, delta, atol=5e-3, rtol=0)
    assert 0 <= (IMAGES + delta).min() <= (IMAGES + delta).max() <= 1
    assert len(delta.flatten(1).norm(dim=1).unique()) >= 7


def test_the_mixture_of_no_strength_changes_nothing_and_a_constant_channel_stays():
    assert ImageMixture(0).sample(IMAGES).abs().max() < 1e-5
    assert not ImageMixture().sample(IMAGES * torch.tensor([1, 0, 1]).view(3, 1, 1))[:, 1].any()


@pytest.mark.parametrize("warp", [True, False])
def test_without_its_warp_the_mixture_moves_no_pixel(warp):
    blank = torch.full((64, 1, 64, 64), 0.3)
    blank[..., 0, :2] = torch.tensor([0.0, 1.0])
    marked = blank.clone()
    marked[..., 30:34, 30:34] = 0.7
    before, after = (x + ImageMixture(warp=warp).sample(x, seeded()) for x in (blank, marked))
    effect = (after - before).abs()
    effect[..., 29:35, 29:35] = 0  # a filter reaches one pixel
    assert bool(effect.max() > 1e-4) == warp == ImageMixture(warp=warp).moves_pixels


@pytest.mark.parametrize(("warp", "most"), [(True, 0.04), (False, 0.002)])
def test_the_mixture_leaves_few_samples_as_they_were(warp, most):
    delta = ImageMixture(warp=warp).sample(IMAGES.repeat(250, 1, 1, 1), seeded())
    assert (delta.flatten(1).abs().amax(dim=1) < 1e-4).float().mean() < most


def test_scaled_noise_follows_each_columns_spread_and_leaves_gaps_alone():
    x = torch.randn(4000, 3) * torch.tensor([1e-3, 1e3, 1]) + 50
    x[0, 2] = torch.nan
    torch.testing.assert_close(ScaledNoise(0.5).sample(x).std(0), torch.tensor([5e-4, 500, 0]), rtol=0.05, atol=0)
    assert ScaledNoise().sample(x[1:2]).all()


@pytest.mark.parametrize("nuisance", [Generic(), ImageMixture(0.5, warp=False), ScaledNoise(0.1)], ids=repr)
def test_each_is_saved_and_loaded(nuisance):
    nuisance.save("nuisance.safetensors")
    found = Nuisance.load("nuisance.safetensors")
    assert torch.equal(found.sample(IMAGES, seeded()), nuisance.sample(IMAGES, seeded()))


class Pictures(L.LightningModule):
    """A classifier or, with ``is_dense``, a segmenter."""

    def __init__(self, is_dense=False):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 2, 1))
        if not is_dense:
            self.net[2] = nn.Sequential(nn.Flatten(), nn.Linear(4 * 16 * 16, 2))

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fit_pictures(callback, is_dense=False, **options):
    labels = (IMAGES[:, 0] if is_dense else IMAGES[:, 0, 0, 0]).round().long()
    return fit(Pictures(is_dense), callback, data=batches(*[(IMAGES, labels)] * 4), **options)


@pytest.mark.parametrize("is_dense", [False, True])
def test_images_get_the_mixture_which_warps_unless_the_targets_are_masks(is_dense):
    callback, mixture = PMHCallback(seed=0), ImageMixture(warp=not is_dense)
    assert_same_training(fit_pictures(callback, is_dense), fit_pictures(PMHCallback(mixture, seed=0), is_dense), atol=0)
    assert f"No nuisance was named, so δ is {mixture!r}." in callback._announced


def test_the_mixtures_filter_weakens_detail_about_as_often_as_it_strengthens_it():
    stripes = (0.5 + 0.1 * torch.sin(torch.arange(16) * torch.pi / 2)).expand(2000, 1, 1, 16, 16)
    changed = _sharpened_or_smeared(stripes, torch.full((2000, 1, 1), 0.3), seeded())[..., 4:12, 4:12]
    assert float((changed.flatten(1).std(1) < stripes[0, ..., 4:12, 4:12].std()).float().mean()) == pytest.approx(
        0.5, abs=0.05
    )


def test_a_table_and_a_hidden_layer_get_scaled_noise():
    assert_same_training(fit(Net(), PMHCallback(seed=0)), fit(Net(), PMHCallback(ScaledNoise(), seed=0)), atol=0)
    options = {"seed": 0, "inject": "net.0"}
    expected = fit_pictures(PMHCallback(ScaledNoise(), **options))
    assert_same_training(fit_pictures(PMHCallback(**options)), expected, atol=0)


def test_the_loggers_are_shown_the_images_above_perturbed_copies():
    loggers = [CSVLogger("csv"), TensorBoardLogger("board")]
    fit_pictures(PMHCallback(), logger=loggers)
    picture = torch.from_numpy(imread(Path(loggers[0].log_dir, "pmh_samples.png"))[..., :3]).permute(2, 0, 1)
    assert picture.shape == (3, 5 * 18, 8 * 18)
    torch.testing.assert_close(picture[:, 1:17, 19:35], IMAGES[1], atol=0.01, rtol=0)
    assert (picture[:, 18:36] - picture[:, :18]).abs().mean() > 0.02
    assert len(EventAccumulator(loggers[1].log_dir).Reload().Images("pmh/samples")) == 1
