"""Market-1501's three folders, whose file names say who is shown and by which camera."""

import re
from pathlib import Path
from typing import NamedTuple

from pmh_tasks.common import archives
from pmh_tasks.common.layout import Layout, find
from pmh_tasks.vision.images import image_names

from pmh_lightning.errors import PMHError

TRAINING, GALLERY, QUERIES = "bounding_box_train", "bounding_box_test", "query"
#: A false detection, which stays in the gallery as a wrong answer.
DISTRACTOR = 0
LAYOUT = Layout(
    "Market-1501",
    "Its makers (Zheng et al., 2015) give it out for research as Market-1501-v15.09.15.zip; Kaggle and Hugging Face "
    "have copies.",
    """
    Market-1501-v15.09.15/  (or the zip file)
      bounding_box_train/
        0002_c1s1_000451_03.jpg
      bounding_box_test/
      query/
    """,
)
_JUNK = -1


class Sighting(NamedTuple):
    person: int
    camera: int
    path: str


def unpack(root: Path) -> None:
    if not any(find(root, GALLERY)) and (archive := next(find(root, "market*1501*.zip"), None)):
        archives.unpack(archive)


def read(root: Path, part: str) -> list[Sighting]:
    """Without junk boxes, which the protocol counts neither for nor against a ranking."""
    folder = next(find(LAYOUT.require(root, GALLERY).parent, part), None)
    if folder is None or not folder.is_dir() or not (names := image_names(folder)):
        raise LAYOUT.missing(root, f"images in {part}/")
    sightings = []
    for name in names:
        match = re.match(r"(?i)(-1|\d+)_c(\d+)", name)
        if match is None:
            raise PMHError(
                f"{folder / name} is not named as PERSON_cCAMERA..., like 0002_c1s1_000451_03.jpg. "
                "Rename it, or move it out of the folder."
            )
        sightings.append(Sighting(int(match[1]), int(match[2]), f"{folder}/{name}"))
    return [sighting for sighting in sightings if sighting.person != _JUNK]
