"""Tables that would mislead."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from pmh_lightning.errors import PMHError

pd = pytest.importorskip("pandas")
from pmh_lightning.domains import limits  # noqa: E402
from pmh_lightning.domains.tables import delimited  # noqa: E402
from tests.domains.test_tables import read, tensors  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::pmh_lightning.errors.DataWarning")
ROWS = 120
RANDOM = np.random.default_rng(0)


@pytest.fixture
def sides():
    values = np.random.default_rng(1).normal(size=(2, ROWS, 3)).round(4)
    return [pd.DataFrame(side, columns=list("abc")).assign(grape=["x", "y"] * (ROWS // 2)) for side in values]


def distinct(dataset):
    return set(map(tuple, dataset.tensors[0].tolist()))


def labels_of(data):
    return [data.classes[number] for number in data.predict_dataloader().dataset.tensors[1]]


@pytest.mark.parametrize("names", [["3.1", "3.10", "3.9"], ["007", "07", "7"], ["1e1", "10", "2"]])
def test_labels_that_differ_only_as_text_are_separate_classes_and_keep_their_spelling(names, sides):
    data, notes = read(*(side.assign(grape=names * 40) for side in sides))
    assert labels_of(data) == names * 40
    assert "as numbers some of them are equal" in notes


def test_a_label_that_another_program_respelt_finds_its_class(sides):
    data, _ = read(sides[0].assign(grape=["1", "02", "2.50"] * 40), sides[1].assign(grape=[1.0, 2.0, 2.5] * 40))
    assert labels_of(data) == ["1", "02", "2.50"] * 40


def test_labels_that_differ_in_letter_case_are_joined_with_a_note_or_kept_apart(sides):
    genotypes = [side.assign(grape=["AA", "Aa", "b"] * 40) for side in sides]
    data, notes = read(*genotypes)
    assert (data.classes, "'AA and Aa'" in notes) == (["AA", "b"], True)
    assert labels_of(read(*genotypes, case_sensitive=True)[0]) == ["AA", "Aa", "b"] * 40


@pytest.mark.parametrize(
    ("label", "options", "is_quantity"),
    [
        (RANDOM.normal(size=ROWS), {}, True),
        (np.r_[np.arange(ROWS - 3) % 19 + 18, 41, 47, 62], {}, True),  # ages
        (np.arange(ROWS) % 5 + 3, {}, False),
        (np.arange(ROWS) % 5 + 3, {"task": "regression"}, True),
    ],
)
def test_a_quantity_is_told_from_classes_unless_the_user_says_which(label, options, is_quantity, sides):
    data, _ = read(*(side.assign(grape=label) for side in sides), **options)
    assert data.is_quantity == is_quantity
    y = data.predict_dataloader().dataset.tensors[1]
    np.testing.assert_allclose(y if is_quantity else list(map(int, labels_of(data))), label, rtol=1e-6)


def test_the_codes_of_many_classes_are_not_taken_for_a_quantity():
    codes = np.arange(220) % 22 + 101
    data, _ = read(*(pd.DataFrame(RANDOM.normal(size=(220, 3)), columns=list("abc")).assign(grape=codes) for _ in "ab"))
    assert list(map(int, labels_of(data))) == codes.tolist()


def test_copies_stay_on_one_side_of_every_split_even_under_other_ids_and_labels(sides):
    source = pd.concat([sides[0]] * 3, ignore_index=True).assign(grape=RANDOM.choice(["x", "y"], 3 * ROWS))
    deployment = pd.concat([sides[1], sides[1], sides[0][:30]], ignore_index=True)
    data, notes = read(*(side.assign(row_id=5 * side.index) for side in (source, deployment)))
    scored = [data.shifted(split)["deployment"] for split in (data.val_set, data.test_set)]
    for parts in ([data.train_set, data.val_set, data.test_set, *scored], [data.target_set, *scored]):
        assert all(map(len, parts))
        assert len(set().union(*map(distinct, parts))) == sum(len(distinct(part)) for part in parts)
    assert "240 samples of the source are copies" in notes
    assert "30 samples of the deployment are copies of the source's" in notes


def test_answers_to_a_few_questions_are_no_copies(sides):
    data, notes = read(*(side.assign(**(side[list("abc")] > 0).astype(int)) for side in sides))
    assert (len(data.test_set), len(data.shifted(data.test_set)["deployment"])) == (18, 49)
    assert "taken for separate samples" in notes


def test_a_groups_rows_stay_together_and_a_repeated_id_suggests_it(sides):
    visits = [side.assign(patient_id=side.index // 4, a=side.index // 4 + 0.5) for side in sides]
    assert "--data.group patient_id" in read(*visits)[1]
    data, _ = read(*visits, group="patient_id")
    patients = [set(part.tensors[0][:, 0].tolist()) for part in (data.train_set, data.val_set, data.test_set)]
    assert list(map(len, patients)) == [22, 4, 4]


@pytest.mark.parametrize(
    ("name", "source", "deployment", "why"),
    [
        ("record", np.arange(ROWS) * 3 + 10, np.arange(ROWS) * 3 + 900, "identify a row"),
        ("customerID", RANDOM.permutation(ROWS) * 7, RANDOM.permutation(ROWS), "identify a row"),
        ("timestamp", RANDOM.random(ROWS) * 1e9, RANDOM.random(ROWS), "identify a row or its time"),
        ("site", 1, 2, "the same in every row"),
        ("year", RANDOM.choice([2019, 2020], ROWS), 2024, "tell the deployment from the source"),
        ("ward", RANDOM.choice(["A", "B"], ROWS), "C", "tell the deployment from the source"),
        ("outcome", [5, 3] * 60, [5, 3] * 60, "repeat the label"),
        ("later", RANDOM.random(ROWS), None, "empty in the deployment"),
    ],
)
def test_a_column_that_would_mislead_is_left_out_unless_it_is_kept(name, source, deployment, why, sides):
    changed = sides[0].assign(**{name: source}), sides[1].assign(**{name: deployment})
    data, notes = read(*changed)
    torch.testing.assert_close(tensors(data), tensors(read(*sides)[0]))
    assert why in notes.partition(f"The columns {name!r} are left out, as ")[2].partition(".")[0]
    assert read(*changed, keep=[name])[0].features > 3


@pytest.mark.parametrize("column", ["a", "grape"])
@pytest.mark.parametrize("code", [-999, 9999, -99.9, -1])
def test_a_likely_code_for_a_missing_value_stops_the_study_and_either_advice_is_followed(code, column, sides):
    sides = [side.assign(**{column: side.a + side.b + 20}) for side in sides]
    coded, emptied = ([s.assign(**{column: s[column].mask(s.index % 10 == 0, v)}) for s in sides] for v in (code, None))
    with pytest.raises(PMHError, match=f"'{code} in {column}'") as raised:
        read(*coded)
    advice = json.loads(re.search(r"--data.missing '(.*?)'`", str(raised.value))[1])
    found, expected = tensors(read(*coded, missing=advice)[0]), tensors(read(*emptied)[0])
    torch.testing.assert_close(found, expected, equal_nan=True)
    data, notes = read(*coded, missing={column: []})
    assert "lacks" not in notes
    assert len(data.train_set) + len(data.val_set) + len(data.test_set) == ROWS


def test_zeros_far_below_the_other_values_stay_zeros_in_a_column_and_in_the_label(sides):
    with_zeros = [s.assign(a=(s.a + 10).mask(s.b < -0.5, 0), grape=(s.c + 100).mask(s.b < 0, 0)) for s in sides]
    data, notes = read(*with_zeros)
    x, y = data.predict_dataloader().dataset.tensors
    np.testing.assert_allclose(y, with_zeros[1].grape, rtol=1e-6)
    assert np.corrcoef(x[:, 0], with_zeros[1].a)[0, 1] == pytest.approx(1)
    assert "which are read as zeros" in notes


def test_a_group_that_both_tables_have_is_in_one_split_on_both_sides(sides):
    visits = [side.assign(a=side.index // 3 + 0.5) for side in sides]
    visits[1]["a"] += 10
    data, notes = read(
        visits[0].assign(patient=[f"P{a:.0f}" for a in visits[0].a - 0.5]),
        visits[1].assign(patient=[f"p{a:.0f}" for a in visits[1].a - 0.5]),
        group="patient",
    )

    def patients(*sets):
        return set(torch.cat([rows.tensors[0][:, 0] for rows in sets]).tolist())

    learnt = patients(data.train_set, data.target_set)
    validated, tested = (patients(rows, data.shifted(rows)["deployment"]) for rows in (data.val_set, data.test_set))
    assert len(learnt) + len(validated) + len(tested) == len(learnt | validated | tested) == 50
    assert "of a group that the source trains on" in notes


def test_paired_rows_are_learnt_from_and_never_scored(sides):
    sides[0][:50].to_csv("first.csv", index=False)
    sides[1][:50].to_csv("second.csv", index=False)
    data, _ = read(*sides, pairs=["first.csv", "second.csv"])
    assert distinct(data.deployment_pairs) <= distinct(data.target_set)
    scored = [data.shifted(rows)["deployment"] for rows in (data.val_set, data.test_set)]
    assert all(len(rows) and not distinct(rows) & distinct(data.deployment_pairs) for rows in scored)


def test_ordinary_values_are_taken_for_neither_codes_nor_ids(sides):
    ordinary = {
        "percent": np.r_[np.arange(ROWS - 3) % 90, 99, 99, 99],
        "spent": np.where(np.arange(ROWS) % 3, RANDOM.exponential(50, ROWS) + 5, 0),
        "income": RANDOM.permutation(ROWS) * 137 + 20_000,
        "body mass index": RANDOM.normal(25, 3, ROWS),
    }
    data, notes = read(*(side.assign(**ordinary) for side in sides))
    assert data.features == 7
    assert "missing" not in notes


def test_pairs_are_matched_by_their_ids_or_row_by_row(sides):
    first = sides[0][:10].assign(serial=[f"s{i}" for i in range(10)]).drop(columns="grape")
    second = first.assign(a=first.a + 1)
    for options, saved, count in (({}, second, 10), ({"id": "serial"}, second[:0:-1], 9)):
        first.to_csv("first.csv", index=False)
        saved.to_csv("second.csv", index=False)
        data, _ = read(*sides, pairs=["first.csv", "second.csv"], **options)
        moves = data.deployment_pairs.tensors[0] - data.source_pairs.tensors[0]
        assert (len(moves), moves[:, 1:].abs().max(), moves[:, 0].std()) == (count, 0, pytest.approx(0, abs=1e-6))
    with pytest.raises(PMHError, match=r"has 10 samples and second\.csv has 9"):
        read(*sides, pairs=["first.csv", "second.csv"])


def test_a_share_of_each_class_of_the_deployments_labels_may_be_learnt_from(sides):
    sides[1].loc[40:, "grape"] = None
    data, _ = read(*sides, train_share=0.25)
    assert data.labelled_set.tensors[1].bincount().tolist() == [5, 5]
    assert len(data.target_set) == 90


def test_the_files_are_read_once_until_they_change(sides, monkeypatch):
    _, notes = read(*sides)
    opened, usual = [], delimited.read_text
    monkeypatch.setattr(delimited, "read_text", lambda path: opened.append(path) or usual(path))
    assert (read("source.csv", "deployment.csv")[1], opened) == (notes, [])
    assert len(read("source.csv", sides[1][:50])[0].predict_dataloader().dataset) == 50


def test_a_batch_that_is_taken_at_once_is_that_of_a_plain_loader(sides):
    data, _ = read(*sides, batch_size=5)
    expected = [tensor[:5] for tensor in data.val_set.tensors]
    for loader in (data.val_dataloader()["clean"], DataLoader(data.val_set, 5)):
        torch.testing.assert_close(next(iter(loader)), expected)


def test_a_workbook_and_a_gzipped_file_give_the_same_rows(sides):
    with pd.ExcelWriter("a.xlsx") as book:
        pd.DataFrame({"About": ["Cellar log"]}).to_excel(book, sheet_name="Notes")
        sides[0].to_excel(book, sheet_name="Wines", index=False, startrow=2, startcol=1)
    sides[1].to_csv("b.csv.gz", index=False)
    data, notes = read("a.xlsx", "b.csv.gz")
    torch.testing.assert_close(tensors(data), tensors(read(*sides)[0]))
    assert "only 'Wines' is read" in notes
    Path("a.xlsx").write_bytes(b"cut")
    with pytest.raises(PMHError, match=r"not a whole \.xlsx file"):
        read("a.xlsx", "b.csv.gz")


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [("MOST_ROWS", 119, "120 rows"), ("MOST_COLUMNS", 3, "4 columns"), ("MOST_CELLS", 400, "484 cells or more")],
)
def test_a_table_past_a_limit_is_refused_before_it_is_parsed(limit, value, message, sides, monkeypatch):
    monkeypatch.setattr(limits, limit, value)
    monkeypatch.delattr(pd, "read_csv")
    with pytest.raises(PMHError, match=f"has {message}, and the limit is {value}"):
        read(*sides)


def test_a_long_table_is_scored_whole_in_a_few_large_batches_and_trained_in_its_own(sides):
    values = np.random.default_rng(2).normal(size=(6400, 3))
    data, _ = read(sides[0], pd.DataFrame(values, columns=list("abc")))
    batches = [x for x, _ in data.predict_dataloader()]
    assert [len(x) for x in batches] == [200] * 32
    assert torch.cat(batches).equal(data.predict_dataloader().dataset.tensors[0])
    assert data.train_dataloader().batch_size == 64
