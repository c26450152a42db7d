from collections import defaultdict
from typing import Any

import torch
from pmh_tasks.common.subsets import held_out
from pmh_tasks.market1501 import files
from pmh_tasks.market1501.files import Sighting
from pmh_tasks.market1501.shifts import SHIFTS
from pmh_tasks.vision.data import ImageDataModule
from pmh_tasks.vision.images import LabelledImages
from torch.utils.data import Dataset, Subset
from torchvision.transforms import v2

from pmh_lightning.errors import PMHError, require_number


class Market1501Data(ImageDataModule):
    """Market-1501 (Zheng et al., 2015), whose task is to find a person again under another camera.

    A training batch holds the pixels, the classes and each image's index. Any other holds the pixels, the people, the
    cameras, whether each image is a query, and its index. A shift's loader holds the queries alone, as the gallery
    stays clean.

    Args:
        root: The folder that holds bounding_box_train, bounding_box_test and query, or the zip file.
        batch_size: The number of images in a batch.
        num_workers: The number of processes that load data. With 0, the main process loads it.
        height: The height that images are resized to, in pixels.
        width: The width that images are resized to, in pixels.
        val_share: The share of the training people that is set aside for validation.
        shifts: The names of the deployment shifts to score under. By default all are used.
    """

    all_shifts = SHIFTS
    #: How many people the training set shows.
    people: int

    def __init__(
        self,
        root: str = "data/market1501",
        batch_size: int = 32,
        num_workers: int = 0,
        height: int = 256,
        width: int = 128,
        val_share: float = 0.1,
        shifts: list[str] | None = None,
    ) -> None:
        super().__init__(root, batch_size, num_workers, val_share, shifts)
        if batch_size == 1:
            raise PMHError("`batch_size`: got 1, but the embedding's BatchNorm needs at least 2.")
        require_number("height", height, positive=True)
        require_number("width", width, positive=True)
        self.save_hyperparameters(ignore=["root", "num_workers"])
        self._resize = v2.Resize((height, width))
        crop = v2.RandomCrop((height, width), padding=round(height / 25))
        self._augment = v2.Compose([self._resize, crop, v2.RandomHorizontalFlip()])

    def prepare_data(self) -> None:
        files.unpack(self.root)

    def read_test_set(self) -> LabelledImages:
        gallery = files.read(self.root, files.GALLERY)
        return self._search("test", files.read(self.root, files.QUERIES), gallery)

    def read_training_sets(self) -> tuple[LabelledImages, LabelledImages]:
        """Validation is a search among unseen people, as the test is, with a query for each person and camera."""
        sightings = [s for s in files.read(self.root, files.TRAINING) if s.person != files.DISTRACTOR]
        is_val = held_out([s.person for s in sightings], self.val_share)
        train = [s for s, held in zip(sightings, is_val, strict=True) if not held]
        val = [s for s, held in zip(sightings, is_val, strict=True) if held]
        people, classes = torch.tensor([s.person for s in train]).unique(return_inverse=True)
        self.people = len(people)
        queries = list({(s.person, s.camera): s for s in val}.values())
        # The queries stay in the gallery, where they answer each other; the protocol hides each from itself.
        return LabelledImages((s.path for s in train), self._augment, classes), self._search("validation", queries, val)

    def shifted(self, dataset: Dataset[Any]) -> dict[str, Dataset[Any]]:
        assert isinstance(dataset, LabelledImages)
        return super().shifted(Subset(dataset, dataset.columns[-1].nonzero().flatten().tolist()))

    def _search(self, part: str, queries: list[Sighting], gallery: list[Sighting]) -> LabelledImages:
        """Person by person and the distractors last, so that a limited number of batches is still a search."""
        cameras = defaultdict(set)
        for sighting in gallery:
            cameras[sighting.person].add(sighting.camera)
        queries = [s for s in queries if s.person != files.DISTRACTOR]
        if not any(cameras[s.person] - {s.camera} for s in queries):
            raise PMHError(
                f"`data.root`: in the {part} images under {self.root}, no query's person is in the gallery under "
                "another camera, so there is nothing to find. Add more of the data."
            )
        rows = [(s, True) for s in queries] + [(s, False) for s in gallery]
        rows.sort(key=lambda row: (row[0].person == files.DISTRACTOR, row[0].person))
        people, camera, is_query = torch.tensor([(s.person, s.camera, is_query) for s, is_query in rows]).T
        return LabelledImages((s.path for s, _ in rows), self._resize, people, camera, is_query)
