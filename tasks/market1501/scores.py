"""The single-query protocol of Market-1501."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pmh_tasks.vision.gathered import Gathered
from torch import Tensor
from torch.nn import functional as F

_QUERIES_AT_ONCE = 256


class Sightings(NamedTuple):
    embeddings: Tensor
    people: Tensor
    cameras: Tensor

    def select(self, rows: Tensor) -> "Sightings":
        return Sightings(*(column[rows] for column in self))


def search_scores(queries: Sightings, gallery: Sightings) -> dict[str, Tensor]:
    """Means over the queries that have an answer, with the gallery ranked by cosine similarity.

    ``map`` averages the precision at each right answer, as most papers do. ``map_trapezoid`` averages it with the
    precision one place earlier, as the data set's own script does. Images that tie share the last of their places.
    """
    rankings = (_of_ranking(*ranking) for ranking in _rankings(queries, gallery))
    scores = queries.embeddings.new_tensor(list(rankings)).view(-1, 3)
    return dict(zip(("rank1", "map", "map_trapezoid"), scores.mean(dim=0), strict=True))


def _rankings(queries: Sightings, gallery: Sightings) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """For each query that has an answer, the distances to its right answers and to all the images that count."""
    directions = F.normalize(gallery.embeddings, dim=1)
    people, cameras = gallery.people.cpu().numpy(), gallery.cameras.cpu().numpy()
    for rows in torch.arange(len(queries.people)).split(_QUERIES_AT_ONCE):
        chunk = queries.select(rows)
        distances = -(chunk.embeddings @ directions.T).cpu().numpy()
        for row, person, camera in zip(distances, chunk.people.tolist(), chunk.cameras.tolist(), strict=True):
            counts = (people != person) | (cameras != camera)
            right = row[counts & (people == person)]
            if len(right):
                yield right, row[counts]


def _of_ranking(right: NDArray[Any], counted: NDArray[Any]) -> tuple[float, float, float]:
    """Only the right answers' places are looked up, which is several times faster than ordering the gallery."""
    right = np.sort(right)
    found, place = (among.searchsorted(right, side="right") for among in (right, np.sort(counted)))
    precision = found / place
    precision_before = np.where(place == 1, 1, (found - 1) / np.maximum(place - 1, 1))
    return float(precision[0] == 1), precision.mean(), (precision + precision_before).mean() / 2


class Search(Gathered):
    """Scores a loader's queries against its own gallery or, once ``clean`` is set, against that loader's."""

    def __init__(self) -> None:
        super().__init__("embeddings", "people", "cameras", "is_query")
        self.clean: Search | None = None

    def compute(self) -> dict[str, Tensor]:
        rows, *columns, is_query = self.gathered()
        sightings = Sightings(*columns)
        if self.clean is None:
            self._query_rows, self._gallery = rows[is_query == 1], sightings.select(is_query == 0)
        clean = self if self.clean is None else self.clean  # which has been computed first
        # With a limited number of batches, a shift's loader reaches more queries than the clean one.
        return search_scores(sightings.select(torch.isin(rows, clean._query_rows)), clean._gallery)
