import io
import math

import numpy as np
import pytest
import torch
from scipy import ndimage
from sklearn.datasets import load_sample_image
from torch.utils._python_dispatch import TorchDispatchMode

from pmh_lightning.errors import PMHError, PMHWarning
from pmh_lightning.nuisance import (
    JPEG,
    Blur,
    ImageMixture,
    InPixels,
    Isotropic,
    Lighting,
    Noise,
    Occlusion,
    Transform,
    corruptions,
)
from tests.callbacks.test_synchronisation import READING

v2 = pytest.importorskip("torchvision.transforms.v2")
Image = pytest.importorskip("PIL.Image")

PIXELS = (torch.rand(4, 3, 16, 16, generator=torch.Generator().manual_seed(0)) * 255).round() / 255
NORMALISED = (PIXELS - 0.5) / 0.25
KINDS = pytest.mark.parametrize("kind", [Blur, JPEG, Lighting, Noise, Occlusion])


def seeded():
    return torch.Generator().manual_seed(1)


def compressed_by_pillow(image, quality):
    Image.fromarray((255 * image).round().byte().permute(1, 2, 0).numpy()).save(
        file := io.BytesIO(), "JPEG", quality=quality
    )
    return torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1) / 255


def test_blur_is_scipys():
    expected = ndimage.gaussian_filter(PIXELS.numpy(), (0, 0, 1, 1), mode="mirror", truncate=3)
    np.testing.assert_allclose(PIXELS + Blur(1).sample(PIXELS), expected, atol=1e-5)


@pytest.mark.parametrize("nuisance", [JPEG(30), Transform(v2.JPEG(30))])
def test_jpeg_is_pillows_also_on_normalised_images(nuisance):
    wrapped = InPixels(nuisance, mean=0.5, std=0.25)
    wrapped.check(NORMALISED)
    found = (NORMALISED + wrapped.sample(NORMALISED)) * 0.25 + 0.5
    assert (found - torch.stack([compressed_by_pillow(image, 30) for image in PIXELS])).abs().mean() < 2 / 255


@KINDS
def test_each_image_gets_its_own_amount_from_the_generator_alone_and_stays_pixels(kind):
    same, state = PIXELS[:1].repeat(6, 1, 1, 1), torch.get_rng_state()
    delta = kind().sample(same, seeded())
    assert len(delta.flatten(1).norm(dim=1).unique()) >= 4
    assert torch.equal(delta, kind().sample(same, seeded()))
    assert torch.equal(state, torch.get_rng_state())
    assert -1e-6 <= (same + delta).min() <= (same + delta).max() <= 1 + 1e-6


@KINDS
def test_normalised_images_and_other_tensors_are_refused(kind):
    with pytest.raises(PMHError, match=rf"InPixels\({kind.__name__}\(\)"):
        kind().check(NORMALISED)
    with pytest.raises(PMHError, match="needs images"):
        kind().check(PIXELS.flatten(1))


@pytest.mark.parametrize("quality", [0, 101, (80, 20), (1, 2, 3), "high"])
def test_an_amount_out_of_range_is_refused(quality):
    with pytest.raises(PMHError, match="quality"):
        JPEG(quality)


def test_a_transform_that_takes_normalised_images_for_pixels_is_named():
    with pytest.warns(PMHWarning, match="has clamped.*InPixels"):
        Transform(v2.ColorJitter(brightness=0.4)).check(NORMALISED)
    with pytest.raises(PMHError, match=r"as bytes.*InPixels"):
        Transform(v2.JPEG(30)).check(NORMALISED)
    Transform(v2.GaussianBlur(3)).check(NORMALISED)
    InPixels(Transform(v2.ColorJitter(brightness=0.4)), mean=0.5, std=0.25).check(NORMALISED)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("quality", [5, 50, 90])
def test_jpeg_of_a_photograph_is_libjpegs_at_any_size(quality, channels):
    photograph = torch.tensor(load_sample_image("china.jpg")[150:211, 200:275, :channels]).permute(2, 0, 1)[None] / 255
    expected = corruptions.jpeg(quality, photograph) - photograph
    error = JPEG(quality).sample(photograph) - expected
    # libjpeg's transform is in whole numbers, so a coefficient near a tie may be rounded the other way.
    assert error.std() < 0.1 * expected.std() + 1 / 255


@pytest.mark.parametrize("channels", [1, 3])
def test_lighting_is_torchvisions(channels):
    pixels = PIXELS[:, :channels]
    expected = corruptions.gamma(0.8, corruptions.contrast(1.3, corruptions.brightness(1.2, pixels)))
    torch.testing.assert_close(pixels + Lighting(1.2, 1.3, 0.8).sample(pixels), expected, atol=1e-3, rtol=0)


def test_each_blur_of_a_batch_is_scipys_at_its_own_sigma():
    sigmas = torch.empty(4).uniform_(0.3, 2, generator=seeded()).tolist()
    for image, found, sigma in zip(PIXELS, PIXELS + Blur().sample(PIXELS, seeded()), sigmas, strict=True):
        expected = ndimage.gaussian_filter(image, sigma, mode="mirror", radius=math.ceil(3 * sigma), axes=(1, 2))
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_an_occlusion_is_one_whole_rectangle_anywhere_in_the_image():
    hidden = -Occlusion(0.25).sample(torch.ones(200, 1, 8, 12), seeded())[:, 0]
    assert torch.equal(hidden, hidden.amax(1, keepdim=True) * hidden.amax(2, keepdim=True))
    assert hidden.sum((1, 2)).unique().tolist() == [24]
    assert hidden.amax(0).all()


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.append(operation.overloadpacket.__name__)
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", [Blur, JPEG, Lighting, Noise, Occlusion, ImageMixture])
def test_the_operations_do_not_grow_with_the_batch_and_none_waits_for_the_device(kind):
    runs = []
    for size in (2, 2, 256):  # the first call makes the constants
        images = torch.rand(size, 3, 32, 32)
        with Operations() as operations:
            kind().sample(images, seeded())
        runs.append(operations.names)
    assert runs[1] == runs[2]
    assert len(runs[2]) < 130
    assert not {*READING, "lift_fresh"}.intersection(runs[2])  # that one makes a tensor from values on the host


LAYOUTS = {"frames second": (0, 1, 2, 3, 4), "channels second": (0, 2, 1, 3, 4), "channels last": (0, 1, 3, 4, 2)}


@pytest.mark.parametrize("kind", [Blur, JPEG, Lighting, Occlusion])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_frame_of_a_clip_or_volume_gets_its_samples_change(kind, channels, layout):
    clips = torch.rand(4, 5, channels, 16, 16)
    expected = torch.stack([kind().sample(frames, seeded()) for frames in clips.unbind(1)], 1)
    nuisance = InPixels(kind(), mean=[0.0] * channels)
    nuisance.check(clips.permute(LAYOUTS[layout]))
    found = nuisance.sample(clips.permute(LAYOUTS[layout]), seeded())
    assert (found - expected.permute(LAYOUTS[layout])).abs().mean() < 1e-4


@pytest.mark.parametrize(
    "nuisance", [Blur(), JPEG(), Lighting() + Noise(), InPixels(Isotropic(0.1), clamp=(0, 1)), Transform(v2.JPEG(30))]
)
def test_bytes_get_the_change_of_their_pixels(nuisance):
    as_bytes = (255 * PIXELS).round().byte()
    nuisance.check(as_bytes)
    found, expected = nuisance.sample(as_bytes, seeded()), 255 * nuisance.sample(PIXELS, seeded())
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


MOVING = [v2.RandomHorizontalFlip(), v2.RandomRotation(20), v2.RandomCrop(32, 4), v2.RandomResizedCrop(32)]
STILL = [v2.ColorJitter(0.4, 0.4, 0.4, 0.1), v2.GaussianBlur(9, 3), v2.JPEG((5, 50)), v2.RandomErasing(1)]
STILL += [v2.GaussianNoise(), v2.RandomInvert(), v2.RandomEqualize(), v2.RandomSolarize(0.5), v2.RandomAutocontrast()]


@pytest.mark.parametrize("fn", MOVING + STILL, ids=lambda fn: type(fn).__name__)
def test_a_transform_knows_whether_it_moves_pixels_even_inside_a_function(fn):
    nuisance = InPixels(Blur() + Transform(lambda x: fn(x)))
    nuisance.check(torch.rand(2, 3, 32, 32))
    assert nuisance.moves_pixels == (fn in MOVING)
