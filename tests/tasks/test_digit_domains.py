import bz2
import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from pmh_tasks.digits import files
from pmh_tasks.digits.domains import DigitDomainsData

from pmh_lightning.errors import PMHError
from tests.tasks.runs import studied

PIXELS = np.random.default_rng(0).integers(256, size=(100, 28, 28), dtype=np.uint8)
DIGITS = np.arange(100, dtype=np.uint8) % 10


def write_mnist(folder, ending=""):
    Path(folder).mkdir(parents=True)
    for name, magic, values in (("images-idx3", 2051, PIXELS), ("labels-idx1", 2049, DIGITS)):
        content = struct.pack(f">{1 + values.ndim}I", magic, *values.shape) + values.tobytes()
        for part in ("train", "t10k"):
            Path(folder, f"{part}-{name}-ubyte{ending}").write_bytes(gzip.compress(content) if ending else content)


def write_usps():
    rows = (enumerate(image.flatten() / 127.5 - 1, 1) for image in PIXELS[:, :16, :16])
    lines = [f"{d + 1} {' '.join(f'{i}:{v:.6f}' for i, v in row)} \n" for d, row in zip(DIGITS, rows, strict=True)]
    Path("usps.bz2").write_bytes(bz2.compress("".join(lines).encode()))


def test_mnist_and_usps_are_read_as_torchvision_reads_them():
    datasets = pytest.importorskip("torchvision.datasets")
    write_mnist("plain/MNIST/raw"), write_mnist("packed", ".gz"), write_usps()
    mnist, usps = datasets.MNIST("plain"), datasets.USPS(".")
    for root in ("plain", "packed"):
        images, digits = files.read("mnist", Path(root), 20)
        torch.testing.assert_close((images[:, 0], digits), (mnist.data[:, 4:24, 4:24] / 255, mnist.targets))
    images, digits = files.read("usps", Path(), 16)
    np.testing.assert_allclose(255 * images[:, 0], usps.data, atol=1.01)  # torchvision rounds down
    assert digits.tolist() == usps.targets


def test_the_splits_share_no_image_and_the_pool_has_no_labels():
    write_mnist("mnist"), write_usps()
    data = DigitDomainsData(".", "mnist", "usps")
    data.setup("fit")
    splits = [data.train_set, data.val_set, data.test_set, data.target_set]
    splits += [data.shifted(split)["usps"] for split in splits[1:3]]
    assert [len(split) for split in splits] == [70, 10, 20, 40, 10, 50]
    assert len(torch.cat([split.tensors[0] for split in splits]).unique(dim=0)) == 200
    assert len(data.target_set[0]) == 1


def test_damaged_and_missing_files_are_named():
    with pytest.raises(PMHError, match=r"has no usps\.bz2"):
        files.read("usps", Path(), 16)
    write_mnist("mnist"), write_usps()
    for collection, path in (("mnist", Path("mnist/train-images-idx3-ubyte")), ("usps", Path("usps.bz2"))):
        path.write_bytes(path.read_bytes()[:-784])
        with pytest.raises(PMHError, match=f"{path.name} is not a whole"):
            files.read(collection, Path(), 16)
    with pytest.raises(PMHError, match="`target`: "):
        DigitDomainsData(source="mnist", target="mnist_5k")


def test_the_real_collections_differ_but_show_the_same_digits():
    pytest.importorskip("mlxtend")
    runs = studied("digits_domains", "--trainer.max_epochs=2", ("erm", "matched", "coral"))
    assert 0.4 < runs["erm"]["shifted/optdigits"] < 0.85 < runs["erm"]["clean"]
    assert runs["matched"]["drift"] < runs["erm"]["drift"] != runs["coral"]["drift"]
