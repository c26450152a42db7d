import io
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

from pmh_lightning.nuisance import corruptions

pytest.importorskip("timm")

import scipy.ndimage
from PIL import Image
from pmh_tasks.common import archives
from pmh_tasks.common.subsets import held_out
from pmh_tasks.vision import shifts
from pmh_tasks.vision.images import LabelledImages, image_names, read_image

from pmh_lightning.domains.images.backbones import on_pixels, timm_network
from pmh_lightning.errors import PMHError


@pytest.mark.parametrize(
    ("image", "kind", "expected"),
    [
        (Image.new("L", (8, 8), 90), "JPEG", (90, 90, 90)),
        (Image.new("CMYK", (8, 8), (255, 0, 155, 0)), "JPEG", (0, 255, 100)),
        (Image.new("RGBA", (8, 8), (90, 90, 90, 255)), "PNG", (90, 90, 90)),
        (Image.new("I;16", (8, 8), 90 * 257), "PNG", (90, 90, 90)),
        (Image.new("RGB", (8, 8), (255, 0, 0)).convert("P"), "PNG", (255, 0, 0)),
    ],
)
def test_every_kind_of_image_gives_its_colour_whatever_its_suffix(image, kind, expected):
    image.save("image.JPEG", kind)
    assert np.asarray(read_image("image.JPEG"))[4, 4].tolist() == pytest.approx(expected, abs=2)


@pytest.mark.parametrize("name", ["cut.jpg", "cut.png"])
@pytest.mark.parametrize("share", [0, 0.7])
def test_a_truncated_image_is_named_and_one_with_trailing_bytes_is_not(name, share):
    Image.effect_noise((64, 64), 50).save(name)
    whole, images = Path(name).read_bytes(), LabelledImages([name], lambda image: image)
    Path(name).write_bytes(whole + b"trailing bytes")
    images.require_whole()
    assert images[0][0].shape == (3, 64, 64)
    Path(name).write_bytes(whole[: int(share * len(whole))])
    for read in (images.require_whole, lambda: images[0]):
        with pytest.raises(PMHError, match=f"{name} is not a whole image"):
            read()


def test_only_images_are_listed():
    for name in ("b.JPG", "a.png", "Thumbs.db", "._a.png", ".DS_Store", "a.txt"):
        Path(name).touch()
    assert image_names(Path()) == ["a.png", "b.JPG"]


@pytest.mark.parametrize(("kind", "name"), [("zip", "data.v1.zip"), ("gztar", "data.v1.tar.gz")])
def test_a_truncated_archive_is_named_and_leaves_nothing_behind(kind, name):
    Path("source").mkdir()
    for number in range(3):
        Path(f"source/{number}").write_bytes(np.random.default_rng(number).bytes(50_000))
    archive = Path(shutil.make_archive("root/data.v1", kind, "source"))
    whole = archive.read_bytes()
    archive.write_bytes(whole[:120_000])
    with pytest.raises(PMHError, match=f"{name} is not a whole archive"):
        archives.unpack(archive)
    assert [path.name for path in Path("root").iterdir()] == [name]
    archive.write_bytes(whole)
    archives.unpack(archive)
    assert Path("root/data.v1/2").read_bytes() == Path("source/2").read_bytes()


def test_an_archive_cannot_write_outside_its_folder():
    Path("root").mkdir()
    with tarfile.open("root/data.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("../../outside"), io.BytesIO())
    with pytest.raises(PMHError, match="outside the destination"):
        archives.unpack(Path("root/data.tar"))
    assert not list(Path().rglob("outside"))


def test_the_shifts_do_what_their_names_say():
    pixels = 0.3 + 0.4 * torch.rand(1, 40, 20).expand(3, -1, -1)
    torch.testing.assert_close(corruptions.brightness(0.5, pixels), pixels / 2)
    torch.testing.assert_close(corruptions.gamma(2, pixels), pixels**2)
    assert corruptions.contrast(0.8, pixels).std() == pytest.approx(0.8 * pixels.std().item(), rel=1e-3)
    assert (corruptions.noise(0.05, pixels) - pixels).std() == pytest.approx(0.05, rel=0.05)
    assert (corruptions.occlusion(0.25, pixels) == 0).float().mean() == 0.25
    blurred = scipy.ndimage.uniform_filter(pixels[0].numpy(), 3)
    np.testing.assert_allclose(shifts.blur(3, pixels)[0, 1:-1, 1:-1], blurred[1:-1, 1:-1], atol=1e-6)
    torch.testing.assert_close(corruptions.rotation(180, pixels), pixels.flip(1, 2))
    assert shifts.zoom(0.5, torch.ones(3, 40, 20)).mean() == pytest.approx(0.25)


def test_whole_groups_are_held_out_whatever_the_order_of_the_rows():
    groups = np.random.default_rng(0).permutation(np.repeat(np.arange(50), 3))
    chosen = groups[held_out(groups, 0.1)]
    assert np.unique(chosen, return_counts=True)[1].tolist() == [3] * 5
    assert set(np.flatnonzero(held_out(np.arange(50), 0.1))) == set(chosen)


def test_a_network_sees_pixels_under_its_own_statistics_and_a_wrong_name_is_answered():
    network = timm_network("test_resnet", False).eval()
    pixels = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(on_pixels(network)(pixels), network((pixels - 0.5) / 0.5))
    with pytest.raises(PMHError, match="Did you mean 'resnet50'"):
        timm_network("resnet5O", False)
    with pytest.raises(PMHError, match=r"could not be loaded.*--model\.pretrained false"):
        timm_network("local-dir:nowhere", True)
