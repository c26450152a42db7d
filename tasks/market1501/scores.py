"""The single-query protocol of Market-1501."""

from typing import NamedTuple

import torch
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
    precision one place earlier, as the data set's own script does.
    """
    gallery = gallery._replace(embeddings=F.normalize(gallery.embeddings, dim=1))
    chunks = torch.arange(len(queries.people)).split(_QUERIES_AT_ONCE)
    scores = torch.cat([_for_each_query(queries.select(rows), gallery) for rows in chunks])
    return dict(zip(("rank1", "map", "map_trapezoid"), scores.mean(dim=0), strict=True))


def _for_each_query(queries: Sightings, gallery: Sightings) -> Tensor:
    order = (queries.embeddings @ gallery.embeddings.T).argsort(dim=1, descending=True, stable=True)
    same_person = gallery.people[order] == queries.people[:, None]
    counts = ~(same_person & (gallery.cameras[order] == queries.cameras[:, None]))
    is_right = same_person & counts
    query, column = is_right.nonzero(as_tuple=True)
    place, found = counts.cumsum(dim=1)[query, column], is_right.cumsum(dim=1)[query, column]
    precision = found / place
    precision_before = torch.where(place == 1, 1, (found - 1) / (place - 1))
    answers = is_right.sum(dim=1)
    areas = torch.stack([precision, (precision + precision_before) / 2], dim=1) / answers[query, None]
    terms = torch.column_stack([place == 1, areas])
    return terms.new_zeros(len(answers), 3).index_add_(0, query, terms)[answers > 0]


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
