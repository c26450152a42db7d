"""Files as their owners see them. The oracle is the table or the picture that was saved."""

import gzip
import struct
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest

from pmh_lightning.errors import PMHError

pd = pytest.importorskip("pandas")
openpyxl = pytest.importorskip("openpyxl")
from PIL import Image, PngImagePlugin  # noqa: E402

from pmh_lightning.domains import limits  # noqa: E402
from pmh_lightning.domains.images.files import levels_of, square  # noqa: E402
from pmh_lightning.domains.tables.files import read_cells  # noqa: E402
from pmh_lightning.domains.tables.table import DataTable  # noqa: E402
from tests.domains.test_tables import read, tensors  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::pmh_lightning.errors.DataWarning")
PLAIN = pd.DataFrame({"size": [1.5, 2.25, 3.0], "kind": ["a", "b", "a"], "mass": [10.0, 20.0, 30.5]})


def table_in(path, some=("size", "mass")):
    return DataTable.of(path, read_cells(Path(path), some))


def numbers_in(path, *names):
    table = table_in(path, names)
    return [table.require("column", name).numbers.tolist() for name in names]


def sides(columns):
    values = np.random.default_rng(0).normal(size=(2, 60, len(columns))).round(3)
    return [pd.DataFrame(side, columns=columns).assign(grape=["x", "y"] * 30) for side in values]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
def test_text_is_decoded_as_it_was_saved(encoding):
    table = PLAIN.rename(columns={"size": "Größe in µm, at 20 °C"}).assign(kind=["rosé", "año", "crème"])
    table.to_csv("t.csv", index=False, encoding=encoding)
    cells = read_cells(Path("t.csv"), ["mass"])
    assert (list(cells), list(cells.kind)) == (list(table), list(table.kind))


@pytest.mark.parametrize(
    "text",
    [
        '"size\n",kind,mass\n1.5,a,10\n2.25,b,20\n3,a,30.5\n',
        'size;"kind\r\nof it";mass\r\n1,5;a;10\r\n2,25;b;20\r\n3;a;30,5\r\n',
        '"size" "kind" "mass"\n"1" 1.5 "a" 10\n"2" 2.25 "b" 20\n"3" 3 "a" 30.5\n',
        "size\tkind\tmass\nr1\t1.5\ta\t10\nr2\t2.25\tb\t20\nr3\t3\ta\t30.5\n",
        'size,kind,mass\n1.5,"a,10\n2.25,b,20\n3,a",30.5\n',
        'size,kind,mass\n1.5,5" pipe,10\n2.25,b,20\n3,"a,30.5\n',
        'size,kind,mass\n1.5,"two\nlines, one cell",10\n2.25,b,20\n3,a,30.5\n',
        'The "best table\nsize,kind,mass\r1.5,a,10\r2.25,b,20\r3,a,30.5\r',
    ],
    ids=["break", "wrapped", "r", "r-tabs", "stray", "unclosed", "two-lines", "title"],
)
def test_every_row_of_a_delimited_file_is_read(text):
    Path("t.csv").write_bytes(text.encode())
    assert numbers_in("t.csv", "size", "mass") == [list(PLAIN["size"]), list(PLAIN.mass)]


def test_unquoted_decimal_commas_are_not_taken_for_row_names():
    Path("t.csv").write_text("size,mass\n1,5,10\n2,25,20\n3,5,30\n")
    with pytest.raises(PMHError, match="row 2: there are more values than the header's 2"):
        table_in("t.csv")


@pytest.mark.parametrize(
    "saved",
    [
        PLAIN.assign(shape=[b"\xff\x00", b"\xfe", None], tags=[[1], [2, 3], []]),
        PLAIN.set_index(["kind", "size"]),
        PLAIN.set_index("size", drop=False),
        PLAIN.set_axis([7, 3, 9]),
    ],
)
def test_parquet_with_an_index_or_odd_columns_is_read(saved):
    saved.to_parquet("t.parquet")
    assert numbers_in("t.parquet", "size", "mass") == [list(PLAIN["size"]), list(PLAIN.mass)]


def test_a_workbooks_numbers_stay_as_stored_and_its_visible_sheet_is_read():
    book = openpyxl.Workbook()
    book.active.append(["density", "ph"])
    book.active.append([9, 9])
    book.active.sheet_state, shown = "hidden", book.create_sheet()
    for row in (["density", "ph"], [1.234, "7,1"], [1.107, 6.125], [None, None], [2, "6,9"]):
        shown.append(row)
    book.save("t.xlsx")
    np.testing.assert_array_equal(
        numbers_in("t.xlsx", "density", "ph"), [[1.234, 1.107, np.nan, 2], [7.1, 6.125, np.nan, 6.9]]
    )


def test_a_columns_own_decimal_mark_wins_and_a_number_that_stays_unclear_is_named():
    Path("t.csv").write_text("a;b;c\n1.234;7,1;1\n0.5;6,25;2\n")
    assert numbers_in("t.csv", "a", "b") == [[1.234, 0.5], [7.1, 6.25]]
    Path("t.csv").write_text("a;b;c\n1.234;7,1;1.125\n0.5;6,25;2\n")
    with pytest.raises(PMHError, match=r"row 2: '1\.125' could hold decimals or thousands"):
        table_in("t.csv", "ab")


@pytest.mark.parametrize(
    ("kept", "lost"), [("0.05", "-0.05"), ("CD4+", "CD4-"), ("1.10", "11.0"), ("x1_10", "x11_0"), ("ab", "a b")]
)
def test_a_column_is_not_read_in_the_place_of_one_that_looks_alike(kept, lost):
    source, deployment = sides([kept, lost])
    with pytest.raises(PMHError, match="lacks the source's columns"):
        read(source, deployment.drop(columns=lost))


def test_headings_and_truth_values_in_other_spellings_match():
    source, deployment = sides(["1100.0", "1100.50", "Body mass (kg)"])
    source, deployment = (
        side.assign(flag=side["1100.0"] > 0, grape=side.grape == "x") for side in (source, deployment)
    )
    respelt = deployment.astype({"flag": int, "grape": int}).set_axis(
        ["1100", "1100,5", "body.mass..kg.", "grape", "flag"], axis=1
    )
    np.testing.assert_equal(
        *(
            np.hstack([t.reshape(len(t), -1) for t in tensors(read(source, side)[0])[1]])
            for side in (respelt, deployment)
        )
    )
    assert read(source.astype({"flag": int}), deployment)[0].features == 4


@pytest.mark.parametrize("form", ["{} kg", "{}%", "${}", "{}°C"])
def test_a_unit_in_every_cell_is_set_aside_and_another_unit_is_named(form):
    plain = sides(["a", "b"])
    source, deployment = (side.assign(a=side.a.map(form.format)) for side in plain)
    np.testing.assert_equal(tensors(read(source, deployment)[0])[1][0].numpy(), tensors(read(*plain)[0])[1][0].numpy())
    with pytest.raises(PMHError, match="a is in lb, and in the source it is in"):
        read(source, deployment.assign(a=plain[1].a.map("{} lb".format)))


@pytest.mark.parametrize("name", ["t.csv.gz", "t.npz", "t.npy"])
def test_a_table_past_the_limit_is_refused_before_it_is_in_memory(name, monkeypatch):
    monkeypatch.setattr(limits, "MOST_CELLS", 10**6)
    Path("t.csv.gz").write_bytes(gzip.compress(b"size,mass\n") + gzip.compress(b"0.5,0.5\n" * 10**6) * 20)
    np.savez_compressed("t.npz", size=np.zeros((10**6, 10)))
    np.lib.format.open_memmap("t.npy", "w+", shape=(10**6, 10))
    tracemalloc.start()
    with pytest.raises(PMHError, match="the limit is 1,000,000"):
        table_in(name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def grey_of(path):
    return square(path, 16, levels_of([Path(path)]))[0].numpy() / 255


@pytest.mark.parametrize(
    ("values", "suffix"),
    [
        *(((RAMP * (2**bits - 1)).round().astype(np.uint16), ".png") for bits in (8, 10, 12, 16)),
        (RAMP.astype(np.float32), ".tif"),
        ((RAMP * 4096 - 1024).astype(np.int32), ".tif"),
        ((RAMP * 2048 + 28672).astype(np.uint16), ".tif"),
    ],
)
def test_an_image_of_any_depth_keeps_its_grey_levels(values, suffix):
    Image.fromarray(values).save(f"deep{suffix}")
    np.testing.assert_allclose(grey_of(f"deep{suffix}"), RAMP, atol=0.005)


def test_twelve_bits_of_colour_keep_their_levels():
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    rows = (RAMP[..., None].repeat(3, axis=2) * 4095).astype(">u2")
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0))
    Path("deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", pixels) + chunk(b"IEND", b""))
    np.testing.assert_allclose(grey_of("deep.png"), RAMP, atol=0.005)


def test_a_deep_image_is_refused_by_a_model_that_saw_none():
    Image.fromarray((RAMP * 4095).astype(np.uint16)).save("deep.png")
    with pytest.raises(PMHError, match=r"deep\.png has more than 8 bits"):
        square("deep.png", 16, None)


@pytest.mark.parametrize(("ink", "expected"), [(0, 1 - RAMP), (255, RAMP)])
def test_ink_on_a_transparent_ground_is_seen(ink, expected):
    Image.fromarray(np.dstack([np.full((16, 16, 3), ink), RAMP * 255]).round().astype(np.uint8)).save("ink.png")
    np.testing.assert_allclose(grey_of("ink.png"), expected, atol=0.005)


def test_odd_metadata_stops_nothing_and_a_damaged_file_is_named():
    image, text, turned = Image.fromarray((RAMP * 255).round().astype(np.uint8)), PngImagePlugin.PngInfo(), Image.Exif()
    text.add_text("comment", "long" * 10**6, zip=True)
    turned[0x112] = 6
    image.save("text.png", pnginfo=text)
    image.save("garbage.jpg", exif=b"Exif\0\0nonsense", quality=100)
    image.save("turned.jpg", exif=turned, quality=100)
    for name, expected in {"text.png": RAMP, "garbage.jpg": RAMP, "turned.jpg": np.rot90(RAMP, -1)}.items():
        np.testing.assert_allclose(grey_of(name), expected, atol=0.02)
    Path("cut.png").write_bytes(Path("text.png").read_bytes()[:-60])
    with pytest.raises(PMHError, match=r"cut\.png is not a whole image"):
        grey_of("cut.png")
