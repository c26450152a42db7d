"""The tutorials, on their real data. Each block runs as it is written, but for the sizes in ``_SMALLER``.

Set PMH_WHOLE_TUTORIALS=1 to keep those too, and add ``-s`` to see the figures that the pages quote.
"""

import gzip
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from pmh_lightning.cli import main
from pmh_lightning.study import StudyResult
from tests.docs.commands import check, commands_in
from tests.docs.pages import TUTORIALS, blocks_of
from tests.tasks.runs import REAL_DATA

_SMALLER = {"STEPS": 4, "TEST_IMAGES": 20, "TEST_SENTENCES": 32}


def needs(folder):
    return pytest.mark.skipif(
        not (REAL_DATA / folder).exists(), reason=f"set PMH_DATA to a folder that holds {folder}/"
    )


def follow(name):
    """Does what the page says, and returns the variables that the reader then has."""
    names = {}
    for block in blocks_of(TUTORIALS / f"{name}.md"):
        if block.file is not None:
            Path(block.file).write_text(block.text, encoding="utf-8")
        elif block.language == "python":
            exec(_sized(block.text), names)
        elif block.language == "bash":
            for command in commands_in(block.text):
                _run(command)
        else:
            assert block.language == "text"
    return names


def _sized(code):
    for name, size in () if os.environ.get("PMH_WHOLE_TUTORIALS") else _SMALLER.items():
        code = re.sub(rf"^{name} = \d+$", f"{name} = {size}", code, flags=re.M)
    return code


def _run(command):
    match command:
        case ["python", script]:
            subprocess.run([sys.executable, script], check=True, timeout=600)
        case ["pmh", *arguments] if "--jobs" not in arguments:
            main(arguments)
        case _:
            assert check(command) == "parsed"


def assert_the_arms_trained_differently(results):
    assert list(results) == ["erm", "augment", "matched"]
    assert all(0 <= value <= 2 for scores in results.values() for value in scores.values())
    assert len({scores["drift"] for scores in results.values()}) == 3


def test_every_tutorial_has_a_test():
    followed = re.findall(r'follow\("(\w+)"\)', Path(__file__).read_text(encoding="utf-8"))
    assert {page.stem for page in TUTORIALS.glob("*.md")} == set(followed)


@needs("tablets")
def test_pairs_lower_the_error_on_the_second_instrument_and_onnx_agrees():
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("onnxruntime")
    Path("data/tablets").mkdir(parents=True)
    for packed in (REAL_DATA / "tablets").glob("*.csv.gz"):
        Path("data/tablets", packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    names = follow("second_instrument")
    assert StudyResult.load("runs/tablets").recommendation.arm == "matched_linear"
    quoted = re.findall(r"^(\w+): RMSE (\S+)$", (TUTORIALS / "second_instrument.md").read_text(encoding="utf-8"), re.M)
    assert names["errors"] == pytest.approx({name: float(error) for name, error in quoted}, abs=0.1)
    np.testing.assert_allclose(names["from_onnx"], pandas.read_csv("predictions.csv").prediction, rtol=1e-4)


@needs("pacs")
def test_the_image_model_trains_and_both_loggers_get_the_penalty():
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("timm")
    with tarfile.open(REAL_DATA / "pacs/pacs_96.tar.gz") as archive:
        for member in archive:
            if member.isfile() and member.name.startswith("PACS/photo/"):
                (file := Path("data", member.name)).parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(archive.extractfile(member).read())
    assert_the_arms_trained_differently(follow("images")["results"])
    assert pandas.read_csv("logs/csv/matched/version_0/metrics.csv")["pmh/penalty"].max() > 0
    assert any(b"pmh/penalty" in file.read_bytes() for file in Path("logs/board/matched").rglob("events.*"))


@needs("sst2")
def test_the_text_model_trains_on_its_second_view():
    pytest.importorskip("transformers")
    Path("data").symlink_to(REAL_DATA.resolve() / "sst2")
    assert_the_arms_trained_differently(follow("text")["results"])


def test_two_processes_train_a_model_that_withstands_the_light(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    results = follow("several_gpus")["results"]
    del sys.modules["train"]
    assert results["matched"]["relit"] > max(0.85, results["erm"]["relit"] + 0.2)
