"""ImageNet-C (Hendrycks and Dietterich, 2019): ImageNet's validation images, cropped and then corrupted."""

from pathlib import Path
from typing import Any

from pmh_tasks.common import archives
from pmh_tasks.common.layout import Layout, find
from pmh_tasks.imagenet.data import ImageNetData, labelled_images
from pmh_tasks.vision.images import LabelledImages, image_names
from torch.utils.data import Dataset
from torchvision.transforms import v2

from pmh_lightning.errors import PMHError, require_choice

_BY_ARCHIVE = {
    "noise.tar": ("gaussian_noise", "shot_noise", "impulse_noise"),
    "blur.tar": ("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    "weather.tar": ("snow", "frost", "fog", "brightness"),
    "digital.tar": ("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
    "extra.tar": ("speckle_noise", "gaussian_blur", "spatter", "saturate"),
}
_ARCHIVE_OF = {name: archive for archive, names in _BY_ARCHIVE.items() for name in names}
_LAYOUT = Layout(
    "ImageNet-C",
    "Get ImageNet-C from https://zenodo.org/records/2235448. A link to a folder elsewhere will do.",
    """
    train/ and val/   (ImageNet, in any of its layouts)
    gaussian_noise/   (or noise.tar, and so on for each corruption)
      1/ to 5/
        n01440764/
          ILSVRC2012_val_00000293.JPEG
    """,
)


class ImageNetCData(ImageNetData):
    """ImageNet, with ImageNet-C's copies of the same test images as its shifts. Validation data has none.

    Args:
        corruptions: The names of the corruptions to score under. By default they are the benchmark's 15, without the
            four of extra.tar.
        severities: The severities to score under, from 1 to 5. Each corruption at each severity is one shift.
        **kwargs: The other arguments of ``ImageNetData``, except for ``shifts``.
    """

    def __init__(
        self, corruptions: list[str] | None = None, severities: tuple[int, ...] = (1, 2, 3, 4, 5), **kwargs: Any
    ) -> None:
        super().__init__(shifts=[], **kwargs)
        if corruptions is None:
            corruptions = [name for name, archive in _ARCHIVE_OF.items() if archive != "extra.tar"]
        for name in corruptions:
            require_choice("corruptions", name, _ARCHIVE_OF)
        if not corruptions or not severities or not set(severities) <= {1, 2, 3, 4, 5}:
            raise PMHError(
                "`corruptions` and `severities` each need one value or more, and severities run from 1 to 5."
            )
        self._corruptions, self._severities = corruptions, severities

    def prepare_data(self) -> None:
        super().prepare_data()
        for name in self._corruptions:
            if not any(find(self.root, name)) and (archive := next(find(self.root, _ARCHIVE_OF[name]), None)):
                archives.unpack(archive)

    def read_test_set(self) -> LabelledImages:
        self._corrupted: dict[str, Dataset[Any]] = {}
        for name in self._corruptions:
            folder = _LAYOUT.require(self.root, name)
            for severity in self._severities:
                shift = f"{name}_{severity}"
                self._corrupted[shift] = self._checked(shift, self._copies(folder / str(severity)))
        return super().read_test_set()

    def shifted(self, dataset: Dataset[Any]) -> dict[str, Dataset[Any]]:
        return self._corrupted if dataset is self.test_set else {}

    def _copies(self, folder: Path) -> LabelledImages:
        """They are cropped already. Within a class, both data sets are in the order of the images' numbers."""
        paths = {}
        for synset, originals in self._tested.items():
            names = image_names(folder / synset) if (folder / synset).is_dir() else []
            if len(names) < (count := len(originals[: self._test_per_class])):
                raise PMHError(
                    f"{folder / synset} has {len(names)} images, but the clean test has {count} of that class. Unpack "
                    "ImageNet-C again, or choose other `--data.corruptions` and `--data.severities`."
                )
            paths[synset] = [f"{folder}/{synset}/{name}" for name in names[:count]]
        return labelled_images(paths, v2.Resize((self.size, self.size)))
