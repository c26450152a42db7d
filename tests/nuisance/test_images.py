import io

import numpy as np
import pytest
import torch
from scipy import ndimage

from pmh_lightning.errors import PMHError, PMHWarning
from pmh_lightning.nuisance import JPEG, Blur, InPixels, Lighting, Noise, Occlusion, Transform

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
