from pathlib import Path

import pytest
from pmh_tasks.common.layout import Layout, find

from pmh_lightning.errors import PMHError

LAYOUT = Layout("Pets", "Get it from its makers.", "\n    labels.csv\n    images/\n      1.jpg\n    ")


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def test_files_are_found_inside_wrapping_folders_nearest_first_and_in_any_case():
    touch("root/a/b/labels.csv", "root/z/LABELS.CSV", "root/__MACOSX/labels.csv", "root/.cache/labels.csv")
    assert list(find(Path("root"), "labels.*")) == [Path("root/z/LABELS.CSV"), Path("root/a/b/labels.csv")]
    assert LAYOUT.require(Path("root"), "other", "b") == Path("root/a/b")


@pytest.mark.parametrize(
    ("root", "state"),
    [("nowhere", "does not exist"), ("root/a.zip", "is not a folder"), ("root", "has no labels.csv (it holds a.zip)")],
)
def test_missing_data_is_answered_with_its_source_and_tree(root, state):
    touch("root/a.zip")
    with pytest.raises(PMHError) as raised:
        LAYOUT.require(Path(root), "labels.csv")
    assert str(raised.value) == (
        f"`data.root`: {root} {state}. Get it from its makers. Pass as `--data.root` a folder that holds:\n"
        "  labels.csv\n  images/\n    1.jpg"
    )
