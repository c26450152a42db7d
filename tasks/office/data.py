import itertools
import re
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import scipy.io
import torch
from pmh_tasks.common import archives
from pmh_tasks.common.layout import find
from sklearn.model_selection import train_test_split
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from pmh_lightning.bases import SplitDataModule
from pmh_lightning.errors import PMHError, require_choice

Domain = Literal["amazon", "webcam", "dslr", "caltech"]

_HELD_OUT = 0.15
_POOL_SHARE = 0.35  # of the target's samples
_ARCHIVES = ("domain_adaptation_images.tar.gz", "office*31*.zip", "office*31*.tar.gz")


class OfficeData(SplitDataModule):
    """Two domains of photographed office objects, one to train on and one to be deployed on.

    The samples are Office-Caltech-10's SURF histograms (Gong et al., 2012), or a frozen network's features of
    Office-31's photographs (Saenko et al., 2010). The target domain is split into ``target_set``, which methods may
    estimate from, and validation and test samples.

    Args:
        root: The folder that holds the files ``DOMAIN_SURF_L10.mat`` or else Office-31's folders, at any depth.
        source: The domain that is trained on.
        target: The domain of the deployment.
        batch_size: The number of samples in a batch.
        network: The network that turns photographs into features, as the name of a timm model or ``local-dir:FOLDER``.
    """

    #: The length of a sample, and the number of classes.
    shape: tuple[int, int]

    def __init__(
        self,
        root: str = "data/office",
        source: Domain = "amazon",
        target: Domain = "webcam",
        batch_size: int = 64,
        network: str = "resnet18.a1_in1k",
    ) -> None:
        super().__init__(batch_size)
        require_choice("source", source, get_args(Domain))
        require_choice("target", target, [domain for domain in get_args(Domain) if domain != source])
        self.save_hyperparameters(ignore="root")
        self._root, self._source, self._target, self._network = Path(root).expanduser(), source, target, network

    def prepare_data(self) -> None:
        if not _surf_files(self._root, self._source) and self._folder(self._source) is None:
            for archive in itertools.islice(find(self._root, *_ARCHIVES), 1):
                archives.unpack(archive)

    def setup(self, stage: str) -> None:
        source, target = self._domains()
        self.shape = source[0].shape[1], int(source[1].max()) + 1
        source_rows, target_rows = _split(source[1], 1 - 2 * _HELD_OUT, 0.5), _split(target[1], _POOL_SHARE, 0.25)
        # By the training samples alone: scaling each domain by its own statistics would already be an adaptation.
        training = source[0][source_rows[0]]
        mean, std = training.mean(dim=0), training.std(dim=0)
        std = std.where(std > 0, 1)  # a feature that training never shows must not swamp the others in the target
        self.train_set, self.val_set, self.test_set, self.target_set, self._target_val, self._target_test = (
            TensorDataset((x[rows] - mean) / std, y[rows])
            for (x, y), split in ((source, source_rows), (target, target_rows))
            for rows in split
        )

    def shifted(self, dataset: Dataset[Any]) -> dict[str, Dataset[Any]]:
        return {self._target: self._target_test if dataset is self.test_set else self._target_val}

    def _domains(self) -> list[tuple[Tensor, Tensor]]:
        source, target = self._folder(self._source), self._folder(self._target)
        if source is None or _surf_files(self._root, self._source):
            return [_read(self._root, domain) for domain in (self._source, self._target)]
        if target is None:
            raise PMHError(f"`data.target`: {self._root} has {source}, but no folder {self._target}. Choose another.")
        from pmh_tasks.office import images  # only photographs need the vision extra

        return images.read([source, target], self._network)

    def _folder(self, domain: str) -> Path | None:
        return next(filter(Path.is_dir, find(self._root, domain)), None)


def _surf_files(root: Path, domain: str) -> list[Path]:
    return sorted(file for file in root.rglob("*") if re.fullmatch(rf"{domain}(10)?_surf_l10\.mat", file.name.lower()))


def _read(root: Path, domain: str) -> tuple[Tensor, Tensor]:
    """The root of each word's share of its image's words, and classes from 0."""
    files = _surf_files(root, domain)
    if not files:
        raise PMHError(
            f"`data.root`: {root} {'holds no' if root.exists() else 'does not exist, so there is no'} SURF features "
            f"of {domain}. Give a folder with amazon_SURF_L10.mat, webcam_SURF_L10.mat, dslr_SURF_L10.mat and "
            "Caltech10_SURF_L10.mat, which come with the geodesic flow kernel's code (Gong et al., 2012). Or give "
            "Office-31's photographs, as amazon/images/back_pack/frame_0001.jpg or domain_adaptation_images.tar.gz."
        )
    try:
        content = scipy.io.loadmat(files[0])
        counts, labels = torch.tensor(content["fts"], dtype=torch.float32), content["labels"].flatten().astype(np.int64)
    except Exception as error:  # a damaged file can fail in any way
        raise PMHError(
            f"{files[0]} is not a whole MATLAB file with fts and labels ({error!r}). Fetch it again."
        ) from error
    return (counts / counts.sum(dim=1, keepdim=True).clamp_min(1)).sqrt(), torch.from_numpy(labels) - 1


def _split(labels: Tensor, first_share: float, val_share_of_rest: float) -> list[Any]:
    """Stratified, and the same whatever the run's seed."""
    try:
        first, rest = train_test_split(np.arange(len(labels)), train_size=first_share, stratify=labels, random_state=0)
        return [first, *train_test_split(rest, train_size=val_share_of_rest, stratify=labels[rest], random_state=0)]
    except ValueError as error:
        raise PMHError(f"`data.root`: some split would lack a class ({error}). Give the whole data set.") from error
