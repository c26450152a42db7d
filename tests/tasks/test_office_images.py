import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("timm")

import timm
from PIL import Image
from pmh_tasks.office import images
from pmh_tasks.office.data import OfficeData
from pmh_tasks.office.model import OfficeMLP

from pmh_lightning.errors import PMHError
from tests.tasks.image_samples import colour, loaded, save
from tests.tasks.runs import studied

NETWORK = "local-dir:network"
CLASSES = ("back_pack", "bike", "mug")


@pytest.fixture
def network():
    network = timm.create_model("test_resnet", num_classes=0)
    network.pretrained_cfg["input_size"] = (3, 28, 28)
    timm.models._hub.save_for_hf(network, "network", safe_serialization=True)
    return network.eval()


def write_office(root, between="images"):
    random = np.random.default_rng(0)
    for domain, light in (("amazon", 1), ("webcam", 0.9)):
        for label, name in enumerate(CLASSES):
            for frame in range(14):
                pixels = (light * random.normal(colour(label), 9, (32, 40, 3))).clip(0, 255).astype(np.uint8)
                save(Image.fromarray(pixels), Path(root, domain, between, name, f"frame_{frame:04d}.jpg"))


def test_features_are_the_networks_under_timms_own_preparation(network):
    write_office("office")
    [(features, classes)] = images.read([Path("office/webcam")], NETWORK)
    config = timm.data.resolve_model_data_config(network) | {"interpolation": "bilinear", "crop_pct": 0.875}
    prepared = timm.data.create_transform(**config)(Image.open("office/webcam/images/bike/frame_0002.jpg"))
    torch.testing.assert_close(features[16], network(prepared[None])[0], atol=1e-5, rtol=1e-3)
    assert classes.tolist() == [0] * 14 + [1] * 14 + [2] * 14


def test_the_archive_and_a_copy_without_the_folder_images_give_the_same(network):
    write_office("office"), write_office("copy/Office-31", between="")
    shutil.make_archive("packed/domain_adaptation_images", "gztar", "office")
    first, second = (loaded(OfficeData(root, network=NETWORK)) for root in ("packed", "copy"))
    torch.testing.assert_close(first.target_set.tensors, second.target_set.tensors)


def test_a_missing_domain_class_or_network_is_named(network):
    write_office("office")
    with pytest.raises(PMHError, match="no folder dslr"):
        loaded(OfficeData("office", target="dslr"))
    with pytest.raises(PMHError, match=r"`data\.network`: timm has no 'resnet81'"):
        loaded(OfficeData("office", network="resnet81"))
    shutil.rmtree("office/webcam/images/bike")
    with pytest.raises(PMHError, match=r"only one of .* has images of 'bike'"):
        loaded(OfficeData("office"))


def test_a_study_fits_the_model_to_the_photographs_and_its_checkpoint_loads(network):
    write_office("office")
    options = f"--data.root=office --data.network={NETWORK} --trainer.max_epochs=5 --pmh.nuisance.rank=2"
    assert [run["clean"] for run in studied("office", options, ("erm", "matched")).values()] == [1, 1]
    model = OfficeMLP.load_from_checkpoint(next(Path("out").rglob("*.ckpt")))
    assert model(torch.zeros(1, network.num_features)).shape == (1, 3)
