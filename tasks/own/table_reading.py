"""A source's and a deployment's tables, from their files to labels and a model's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from pmh_tasks.own import labels, pairs, screening
from pmh_tasks.own.columns import Choices, Feature, features_of, numbers_of
from pmh_tasks.own.domains import Side
from pmh_tasks.own.kinship import Kinship
from pmh_tasks.own.rows import TableRows
from pmh_tasks.own.shift import column_shift
from torch import Tensor

from pmh_lightning._inputs.cells import MISSING, Column, Decimal
from pmh_lightning._inputs.encoding import Categories, TableEncoding
from pmh_lightning._inputs.limits import require_size
from pmh_lightning._inputs.notes import listed, note
from pmh_lightning._inputs.table import DataTable
from pmh_lightning._inputs.table_files import read_cells
from pmh_lightning.errors import PMHError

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
    missing: dict[str, list[float]]
    decimal: Decimal | None
    case_sensitive: bool
    safeguards: bool


class TableReading:
    def __init__(self, source: Path, deployment: Path, paired: Sequence[Path], options: TableOptions) -> None:
        self._options, self._paired = options, paired
        self._source = first = read_rows(source, [options.label], options.decimal)
        self._deployment = second = read_rows(deployment, list(first.columns), options.decimal)
        shared = {column.name for name in first.columns if (column := second.find(name))}
        if extra := [name for name in second.columns if name not in shared]:
            note(f"The columns {listed(extra)} are left out, as only the deployment has them.")
        choices = _choices(first, options, bool(paired))
        self.labels = self._labels(source, choices)
        known = self.labels.source.double().where(labels.has_label(self.labels.source), np.nan).numpy()
        self._features, left_out = features_of(first, second, known, choices)
        self._id = options.id or _likely_id(first, left_out)
        self.kinship = self._kinship(left_out)
        self.pairs = 0

    def learn_from(self, training_rows: Tensor) -> dict[str, int]:
        columns = [feature.fitted(training_rows.numpy(), self._options.case_sensitive) for feature in self._features]
        width = sum(column.width for column in columns)
        require_size(f"With a column for each category, {self._source.origin}", len(self._source), width)
        self._encoding = encoding = TableEncoding(columns, self._deployment.decimal, self._id)
        for own, column in encoding.matched(self._deployment):
            if isinstance(own, Categories) and (new := own.unknown_in(column)):
                note(
                    f"In the deployment, the column {own.name!r} has the values {listed(new)}, which the training "
                    "rows lack. The model reads them as belonging to none of the categories that it knows."
                )
        self._values = {"source": encoding.encode(self._source), "deployment": encoding.encode(self._deployment)}
        if self._paired:
            self._values["source_pairs"], self._values["deployment_pairs"] = self._read_pairs()
            self.pairs = len(self._values["source_pairs"])
        return {"features": width}

    def dataset(self, side: Side, rows: Tensor, labels: Tensor) -> TableRows:
        return TableRows(self._values[side][rows], labels)

    def inputs(self) -> dict[str, Any]:
        return self._encoding.as_dict()

    def shift(self) -> dict[str, Any]:
        return column_shift(self._features)

    def _labels(self, path: Path, choices: Choices) -> labels.Labels:
        options, own = self._options, self._source.require("label", self._options.label)
        other = self._deployment.find(own.name)
        if not own.is_present.all():
            note(
                f"These values are read as a missing label, in any letter case: {listed(MISSING)}. If one is a class, "
                "rename it."
            )
        if (options.task or _guessed_task(own, options.safeguards)) == "classification":
            first = _names(own, by_value=not options.safeguards)
            second = [""] * len(self._deployment)
            if other is not None:
                second = _names(other, by_value=not options.safeguards, keeps_minus="-" in first)
            found = labels.of_classes(path, first, second, options.case_sensitive)
            _note_equal_numbers(found.classes or [])
            return found
        advice = ", or give `--data.task classification`"
        there = np.full(len(self._deployment), np.nan) if other is None else self._deployment.numbers_of(other, advice)
        sides, codes = numbers_of(own.name, [self._source.numbers_of(own, advice), there], choices)
        if codes:
            note(
                f"The label's values {listed(codes)} are read as codes for a missing value, so those rows have no "
                "label."
            )
        return labels.of_quantity(path, *sides)

    def _kinship(self, left_out: dict[str, str]) -> Kinship:
        source, deployment, group = self._source, self._deployment, self._options.group
        found = Kinship.none(len(source), len(deployment))
        if self._options.safeguards:
            found = Kinship.of_copies(*_contents(self._features))
        if group is not None:
            other = deployment.find(group)
            return found.joined_by(
                _numbered(source.require("group", group)), None if other is None else _numbered(other)
            )
        for name in filter(screening.is_named_as_id, left_out):
            if 1 < len(set(ids := _names(source.columns[name]))) < len(ids):
                note(
                    f"Some rows share their {name!r}. If they are of one subject, testing on some after training on "
                    f"others flatters the model. To keep them together, give `--data.group {name}`."
                )
        return found

    def _read_pairs(self) -> list[Tensor]:
        tables = [read_rows(path, self._encoding.names, self._options.decimal) for path in self._paired]
        name = self._options.id or self._id or next(filter(screening.is_named_as_id, tables[0].columns), None)
        columns = [table.find(name) for table in tables]
        if self._options.id and (any(columns) or not self._source.find(name)):
            columns = [table.require("id", self._options.id) for table in tables]
        ids = [_names(column) for column in columns if column is not None]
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
        return [first, second]


def read_rows(path: Path, some_columns: Sequence[str], decimal: Decimal | None) -> DataTable:
    """Read a table's rows, without those that hold no data."""
    table = DataTable.of(path, read_cells(path, some_columns), decimal)
    is_stray = table.holds_no_data([c for c in table.columns.values() if c.holds_numbers], lone_values=True)
    if is_stray.all():
        raise PMHError(f"{path} has no rows. Give a table that has some.")
    if not is_stray.any():
        return table
    stray = table.rows[is_stray].tolist()
    note(f"The rows {listed(stray)} of {path.name} are left out, as they hold a total, units or a remark.")
    return table.take(np.flatnonzero(~is_stray))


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
    if alike := values.index[values.duplicated(keep=False)].tolist():
        note(f"The labels {listed(alike)} are separate classes, though as numbers some of them are equal.")


def _names(column: Column, **options: bool) -> list[str]:
    codes, names = column.names(**options)
    return np.array(names, dtype=object)[codes].tolist()


def _numbered(column: Column) -> np.ndarray:
    """Equal names get equal numbers, and a missing one gets -1."""
    return pd.factorize(np.array([name or None for name in _names(column)], dtype=object))[0]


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
