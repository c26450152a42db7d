from pathlib import Path

import pytest

pytest.importorskip("pandas")

from pmh_lightning.domains.tables.delimited import read_table, require_values
from pmh_lightning.errors import PMHError

CLEAN = "Image Index,Age,Finding Labels\n007.png,58,Mass|Hernia\n008.png,3,NA\n"


def read(text, columns=("Image Index", "Finding Labels"), **options):
    Path("table").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_table(Path("table"), columns, **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
        CLEAN.replace(",", "\t").replace("\n", "\r"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("Image Index", "IMAGE_INDEX"),
        CLEAN.replace("Labels\n", "Labels,\n"),
        CLEAN.replace("Hernia\n", "Hernia,,\n,,\n\n"),
        'sep=,\n"Findings, 2017",,\n\n' + CLEAN,
        '"finding labels"|"image index"\n"Mass|Hernia"|"007.png"\nNA|008.png',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(text):
    assert read(text).to_dict("list") == {
        "Image Index": ["007.png", "008.png"],
        "Finding Labels": ["Mass|Hernia", "NA"],
    }


def test_quotation_marks_can_be_ordinary_characters_and_columns_optional():
    options = {"columns": ["sentence"], "optional": ["label", "index"], "quoted": False}
    expected = {"sentence": ['" so , good', 'bad "'], "label": ["1", ""]}
    assert read('sentence\tlabel\n" so , good \t1\nbad "\n', **options).to_dict("list") == expected
    assert read('sentence,label\n""" so , good",1\n"bad """,\n', **options).to_dict("list") == expected
    assert read("sentence\tlabel\n", **options).empty


def test_a_bad_value_is_named_with_its_row_in_the_file():
    ages = read("A title\n\n" + CLEAN.replace("\n008.png,3", "\n\n008.png,three"), ["age"])["age"]
    with pytest.raises(PMHError, match="table, row 6: age is 'three', but it must be a number"):
        require_values(Path("table"), ages, ages.str.isdigit(), "a number")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "It is empty"),
        (CLEAN.replace("Finding ", ""), "needs a header that names 'Image Index', 'Finding Labels'.*starts with"),
        (CLEAN.replace("Mass|", "Mass,"), "row 2: there are more values than the header's 3"),
        (CLEAN.replace("Age", "image index"), "more than one column 'Image Index'"),
        (CLEAN.replace("58", '"58'), "unclosed quotation mark"),
    ],
)
def test_a_table_that_cannot_be_read_for_certain_is_refused(text, message):
    with pytest.raises(PMHError, match=message):
        read(text)
