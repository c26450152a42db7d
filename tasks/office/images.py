"""Office-31's photographs, as the features of a frozen network."""

from functools import lru_cache
from pathlib import Path

import torch
from lightning.pytorch.utilities import rank_zero_info
from pmh_tasks.common.layout import find
from pmh_tasks.vision.images import image_names, read_image
from torch import Tensor
from torchvision.transforms import v2

from pmh_lightning.domains.images.backbones import on_pixels, timm_network
from pmh_lightning.domains.listing import visible_entries
from pmh_lightning.errors import PMHError
from pmh_lightning.randomness import forked

_BATCH_SIZE = 32


def read(folders: list[Path], network: str) -> list[tuple[Tensor, Tensor]]:
    """For each domain's folder, its images' features and their classes from 0."""
    first, *others = domains = [_by_class(folder) for folder in folders]
    for folder, classes in zip(folders[1:], others, strict=True):
        unshared = classes.keys() ^ first.keys()
        if unshared:
            raise PMHError(
                f"`data.root`: only one of {folders[0]} and {folder} has images of {min(unshared)!r}. The domains "
                "must have the same classes, so unpack the data again."
            )
    return [
        (
            _features(network, tuple((path, path.stat().st_mtime_ns) for paths in classes.values() for path in paths)),
            torch.tensor([label for label, paths in enumerate(classes.values()) for _ in paths]),
        )
        for classes in domains
    ]


def _by_class(folder: Path) -> dict[str, list[Path]]:
    """The makers' archive has a folder ``images`` between a domain and its classes, which some copies leave out."""
    top = next(find(folder, "images"), folder).resolve()
    found = {
        e.name.lower(): [top / e.name / n for n in image_names(Path(e))] for e in visible_entries(top) if e.is_dir()
    }
    classes = {name: found[name] for name in sorted(found) if found[name]}
    if len(classes) < 2:
        raise PMHError(
            f"`data.root`: {top} must hold a folder of images for each class, such as back_pack/frame_0001.jpg."
        )
    return classes


@lru_cache(maxsize=2)  # a study makes its data anew for each run
def _features(network: str, files: tuple[tuple[Path, int], ...]) -> Tensor:
    """Each file comes with its time of change, so that an edited one is read again."""
    rank_zero_info(f"Passing {len(files):,} images through {network}")
    with forked(torch.device("cpu")), torch.no_grad():  # whether this runs or is remembered must not move the seed
        encoder = timm_network(network, pretrained=True, argument="data.network", num_classes=0)
        side = encoder.pretrained_cfg["input_size"][-1]
        crop = v2.Compose([v2.Resize(round(side / 0.875)), v2.CenterCrop(side), v2.PILToTensor()])
        encode = on_pixels(encoder).eval()
        batches = (files[start : start + _BATCH_SIZE] for start in range(0, len(files), _BATCH_SIZE))
        return torch.cat([encode(torch.stack([crop(read_image(path)) for path, _ in b]) / 255) for b in batches])
