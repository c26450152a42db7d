"""A source's and a deployment's tables, from their files to labels and a model's inputs."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pmh_lightning.domains import labels, pairs
from pmh_lightning.domains.groups import Groups
from pmh_lightning.domains.limits import require_size
from pmh_lightning.domains.names import places
from pmh_lightning.domains.reading import Side
from pmh_lightning.domains.tables import screening
from pmh_lightning.domains.tables.cells import Column, Decimal
from pmh_lightning.domains.tables.columns import (
    Choices,
    Feature,
    as_option,
    codes_of,
    features_of,
    require_no_likely_codes,
)
from pmh_lightning.domains.tables.encoding import Categories, TableEncoding, without_codes
from pmh_lightning.domains.tables.files import read_cells
from pmh_lightning.domains.tables.rows import TableRows
from pmh_lightning.domains.tables.shift import column_shift
from pmh_lightning.domains.tables.table import DataTable
from pmh_lightning.errors import PMHError, listed, note

Task = Literal["classification", "regression"]

_FEWEST_CLASSES_TO_DOUBT = 20


@dataclass(frozen=True)
class TableOptions:
    """The arguments of ``TableData`` that say how its tables are read."""

    label: str
    task: Task | None
    id: str | None
    group: str | None
    ignore: list[str]
    keep: list[str]
    categories: list[str]
    missing: dict[str, list[float | str]]
    decimal: Decimal | None
    case_sensitive: bool
    safeguards: bool


class TableReading:
    def __init__(self, source: Path, deployment: Path, paired: Sequence[Path], options: TableOptions) -> None:
        self._options, self._paired = options, paired
        self._source = first = read_rows(source, [options.label], options.decimal)
        self._deployment = second = read_rows(deployment, list(first.columns), options.decimal)
        shared = {column.name for column in second.find_each(list(first.columns)) if column is not None}
        extra = [name for name in second.columns if name not in shared]
        if extra:
            note(f"The columns {listed(extra)} are left out, as only the deployment has them.")
        choices = _choices(first, options, bool(paired))
        self.labels = self._labels(source, choices)
        known = self.labels.source.double().where(labels.has_label(self.labels.source), np.nan).numpy()
        self._features, left_out = features_of(first, second, known, choices)
        self._id = options.id or _likely_id(first, left_out)
        self.groups = self._groups(left_out)
        self.pairs, self.is_paired = 0, torch.zeros(len(second), dtype=torch.bool)

    def learn_from(self, training_rows: Tensor, frozen: Mapping[str, Any] | None) -> None:
        columns = [feature.fitted(training_rows.numpy(), self._options.case_sensitive) for feature in self._features]
        encoding = TableEncoding([column for column in columns if column.width], self._deployment.decimal, self._id)
        if frozen is not None:
            encoding = TableEncoding.from_dict(frozen)
        width = sum(column.width for column in encoding.columns)
        if not width:
            raise PMHError(f"{self._source.origin} has no number, and no category that is common enough to learn from.")
        require_size(f"With a column for each category, {self._source.origin}", len(self._source), width)
        for own, column in encoding.matched(self._deployment):
            new = own.unknown_in(column) if isinstance(own, Categories) else []
            if new:
                note(
                    f"In the deployment, the column {own.name!r} has the values {listed(new)}, which few or none of "
                    "the training rows have. The model reads them as belonging to none of the categories that it knows."
                )
        self._encoding = encoding
        self._values = {"source": encoding.encode(self._source), "deployment": encoding.encode(self._deployment)}
        if self._paired:
            self._read_pairs()

    def values(self, side: Side) -> Tensor:
        return self._values[side]

    def dataset(self, side: Side, rows: Tensor, labels: Tensor) -> TableRows:
        return TableRows(self._values[side][rows], labels)

    def inputs(self) -> dict[str, Any]:
        return self._encoding.as_dict()

    def shift(self) -> dict[str, Any]:
        return column_shift(self._features)

    def digest(self) -> str:
        # Of the numbers as they were read, since their mean and spread may round otherwise on another machine.
        found = hashlib.sha256()
        for feature in self._features:
            found.update(np.nan_to_num(np.concatenate([feature.source, feature.deployment]), nan=np.inf).tobytes())
        for path in self._paired:
            found.update(path.read_bytes())
        return found.hexdigest()

    def _labels(self, path: Path, choices: Choices) -> labels.Labels:
        options, own = self._options, self._source.require("label", self._options.label)
        other = self._deployment.find(own.name)
        if (options.task or _guessed_task(own, options.safeguards)) == "classification":
            known = _classes_spelt_like_gaps(own, choices)
            first = own.name_of_each_row(by_value=not options.safeguards, known=known)
            second = [""] * len(self._deployment)
            if other is not None:
                second = other.name_of_each_row(by_value=not options.safeguards, known=known)
            gaps = dict.fromkeys((f"{code}".removesuffix(".0") for code in choices.missing.get(own.name, [])), "")
            first, second = ([gaps.get(name, name) for name in side] for side in (first, second))
            found = labels.of_classes(path, first, second, options.case_sensitive)
            _note_equal_numbers(found.classes or [])
            return found
        advice = ", or give `--data.task classification`"
        there = np.full(len(self._deployment), np.nan) if other is None else self._deployment.numbers_of(other, advice)
        sides = [
            without_codes(side, codes_of(own.name, choices)) for side in (self._source.numbers_of(own, advice), there)
        ]
        require_no_likely_codes({own.name: sides}, choices)
        return labels.of_quantity(path, *sides)

    def _groups(self, left_out: dict[str, str]) -> Groups:
        source, deployment, group = self._source, self._deployment, self._options.group
        found = Groups.none(len(source), len(deployment))
        if self._options.safeguards:
            found = Groups.of_copies(*_contents(self._features))
        if group is not None:
            first, other = source.require("group", group).name_of_each_row(), deployment.find(group)
            second = [""] * len(deployment) if other is None else other.name_of_each_row()
            return found.joined_by(_numbered(first, second, self._options.case_sensitive))
        for name in filter(screening.is_named_as_id, left_out):
            if 1 < len(set(source.columns[name].name_of_each_row())) < len(source):
                note(
                    f"Some rows share their {name!r}. If they are of one subject, testing on some after training on "
                    f"others flatters the model. To keep them together, give `--data.group {name}`."
                )
        return found

    def _read_pairs(self) -> None:
        tables = [read_rows(path, self._encoding.names, self._options.decimal) for path in self._paired]
        name = self._options.id or self._id or next(filter(screening.is_named_as_id, tables[0].columns), None)
        columns = [table.find(name) for table in tables]
        if self._options.id and (any(columns) or not self._source.find(name)):
            columns = [table.require("id", self._options.id) for table in tables]
        ids = [column.name_of_each_row() for column in columns if column is not None]
        # A column that was only guessed to hold ids may number the measurements, and not the samples.
        if len(ids) == 2 and (self._options.id or set(ids[0]) & set(ids[1])):
            rows, how = pairs.by_id(self._paired, ids), f"by {name!r}"
        else:
            advice = "name a column that both have with `--id`"
            rows, how = pairs.in_order(self._paired, [len(table) for table in tables], advice), "row by row"
        first, second = (self._encoding.encode(table)[own] for table, own in zip(tables, rows, strict=True))
        if first.equal(second):
            raise PMHError(
                "`pairs`: the two tables hold the same values, so they show no shift. Give each side's own "
                "measurements."
            )
        note(f"{len(first):,} pairs are matched {how}.")
        self._values |= {"source_pairs": first, "deployment_pairs": second}
        self.pairs = len(first)
        # As it may have been saved with fewer digits, a paired sample is also known by its id.
        is_paired = np.isin(_row_hashes(self._values["deployment"]), _row_hashes(second))
        own_ids = self._deployment.find(name)
        if own_ids is not None and self._options.id and len(ids) == 2:
            is_paired |= np.isin(own_ids.name_of_each_row(), np.array(ids[1])[rows[1]])
        self.is_paired = torch.from_numpy(is_paired)


def read_rows(path: Path, some_columns: Sequence[str], decimal: Decimal | None) -> DataTable:
    """Read a table's rows, without those that hold no data."""
    table = DataTable.of(path, read_cells(path, some_columns), decimal)
    is_stray = table.holds_no_data([c for c in table.columns.values() if c.holds_numbers], lone_values=True)
    if is_stray.all():
        raise PMHError(f"{path} has no rows. Give a table that has some.")
    is_empty = ~np.any([column.is_present for column in table.columns.values()], axis=0)
    stray = table.rows[is_stray & ~is_empty].tolist()
    if stray:
        note(f"The rows {listed(stray)} of {path.name} are left out, as they hold a total, units or a remark.")
    return table.take(np.flatnonzero(~is_stray)) if is_stray.any() else table


def _choices(source: DataTable, options: TableOptions, has_pairs: bool) -> Choices:
    def named(argument: str, *names: str | None) -> set[str]:
        return {source.require(argument, name).name for name in names if name is not None}

    unused = named("label", options.label) | named("ignore", *options.ignore) | named("group", options.group)
    if source.find(options.id) or not has_pairs:  # the pairs alone may have ids
        unused |= named("id", options.id)
    return Choices(
        unused,
        named("keep", *options.keep),
        named("categories", *options.categories),
        {source.require("missing", name).name: codes for name, codes in options.missing.items()},
        options.case_sensitive,
        options.safeguards,
    )


def _guessed_task(label: Column, safeguards: bool) -> Task:
    rows = int(label.is_present.sum())
    if not label.holds_numbers:
        count = len(set(label.names()[1]) - {""})
        if count > max(_FEWEST_CLASSES_TO_DOUBT, rows / 5):
            raise PMHError(
                f"`label`: {label.name!r} has {count:,} different values in {rows:,} rows, so it does not hold "
                "classes. Name the column that does, or give `--data.task classification`."
            )
        return "classification"
    values, counts = np.unique(label.numbers[np.isfinite(label.numbers)], return_counts=True)
    is_quantity = len(values) > _FEWEST_CLASSES_TO_DOUBT and (
        (values % 1 != 0).any() or len(values) > rows / 5 or (safeguards and _thins_out(values, counts))
    )
    if is_quantity:
        note(f"{label.name!r} is read as a quantity. If its values are classes, give `--data.task classification`.")
    elif len(values) > 2:
        note(f"{label.name!r} is read as classes. If it is a quantity, give `--data.task regression`.")
    return "regression" if is_quantity else "classification"


def _thins_out(values: np.ndarray, counts: np.ndarray) -> bool:
    """Whether whole numbers grow rare at the top, as ages and counts do and the codes of classes seldom do.

    Classes that are numbered from 0 or 1 are often in the order of their size, so those never count.
    """
    numbers_classes = values[0] in (0, 1) and (np.diff(values) == 1).all()
    return not numbers_classes and bool((counts[-3:] < 5).all())


def _note_equal_numbers(classes: list[str]) -> None:
    values = pd.to_numeric(pd.Series(classes, index=classes), errors="coerce").dropna()
    alike = values.index[values.duplicated(keep=False)].tolist()
    if alike:
        note(f"The labels {listed(alike)} are separate classes, though as numbers some of them are equal.")


def _classes_spelt_like_gaps(label: Column, choices: Choices) -> list[str]:
    """Among classes that are words, NA may be North America, so the user must say. A minus beside a plus is a class."""
    signs = ["-"] if "+" in label.names()[1] else []
    words = [] if label.holds_numbers else label.words_for_missing()
    if label.name in choices.missing:
        gaps = {str(word).lower() for word in choices.missing[label.name]}
        return signs + [word for word in label.words_for_missing() if word.lower() not in gaps]
    if words and choices.safeguards:
        raise PMHError(
            f"`label`: {label.name!r} holds {listed(words)}, which could be a class or a missing label. If it is a "
            f"class, give `--data.missing '{as_option({label.name: []}, choices)}'`, and if not, "
            f"`--data.missing '{as_option({label.name: words}, choices)}'`."
        )
    return signs


def _numbered(first: list[str], second: list[str], case_sensitive: bool) -> np.ndarray:
    """For the rows of both sides: equal names get equal numbers, and a missing one gets -1."""
    known = list(dict.fromkeys(first))
    in_source = places(second, known, case_sensitive=case_sensitive)
    respelt = [name if place < 0 else known[place] for name, place in zip(second, in_source, strict=True)]
    keys = [(name if case_sensitive else name.casefold()) or None for name in (*first, *respelt)]
    return pd.factorize(np.array(keys, dtype=object))[0]


def _row_hashes(values: Tensor) -> np.ndarray:
    return pd.util.hash_pandas_object(pd.DataFrame(values.numpy()), index=False).to_numpy()


def _likely_id(source: DataTable, left_out: dict[str, str]) -> str | None:
    """Of the columns that the model does not read, one that is named so or else the first that never repeats."""
    reasons = (screening.IDENTIFIES, screening.TOO_MANY_WORDS, screening.NUMBERS_ROWS)
    names = [name for name, why in left_out.items() if why in reasons and name]
    unique = (name for name in names if source.columns[name].cells.is_unique)
    return next(filter(screening.is_named_as_id, names), None) or next(unique, None)


def _contents(features: list[Feature]) -> tuple[np.ndarray, int, float]:
    """A hash of each row of both sides, how many are the source's, and the chance that unrelated rows are equal."""
    rows = len(features[0].source)
    hashes, chance = np.zeros(rows + len(features[0].deployment), dtype=np.uint64), 1.0
    for feature in features:
        codes = pd.factorize(np.concatenate([feature.source, feature.deployment]), use_na_sentinel=False)[0]
        hashes = pd.util.hash_array(hashes * np.uint64(1_000_003) + codes.astype(np.uint64))
        counts = np.bincount(codes).astype(float)
        chance *= (counts * (counts - 1)).sum() / (len(codes) * (len(codes) - 1))
    return hashes, rows, chance
