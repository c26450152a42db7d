"""Every fenced block of the README and the manual. A page's blocks run in order, in one folder and one namespace."""

import json
import re
import runpy
import shutil
import sys
from contextlib import chdir
from functools import partialmethod
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import yaml
from lightning import Trainer

from pmh_lightning import PMHCallback
from pmh_lightning.nuisance import Transform
from pmh_lightning.study import study
from tests.docs import my_project
from tests.docs.commands import check, commands_in
from tests.docs.pages import PAGES, ROOT, Block, blocks_of
from tests.support import Net, assert_same_training, fit, loader, weights, wobble

_WITH_BLOCKS = [page for page in PAGES if blocks_of(page)]


@pytest.fixture(scope="module", autouse=True)
def _reports_without_pictures():
    """Drawing them is a third of a short study's time, and the reports have tests of their own."""
    with patch("pmh_lightning.report.page._embedded", return_value=""):
        yield


@pytest.fixture(scope="module")
def readers_folder(tmp_path_factory):
    """The reader's files, and the study that several pages go on from."""
    with chdir(tmp_path_factory.mktemp("reader")):
        my_project.write_files()
        check(["pmh", "study", "digits", "--out", "runs/digits", "--arms", "erm", "matched"])
        return Path.cwd()


@pytest.fixture
def _as_the_reader(readers_folder, tmp_path, monkeypatch):
    shutil.copytree(readers_folder, tmp_path, dirs_exist_ok=True)
    Path("benchmarks").symlink_to(ROOT / "benchmarks")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "my_project", my_project)


def run(block, names):
    if block.file is not None:
        Path(block.file).write_text(block.text, encoding="utf-8")
    elif block.language == "python":
        run_python(block, names)
    elif block.language == "bash":
        for command in commands_in(block.text):
            print(f"{check(command)}: {' '.join(command)}")
    elif block.language == "yaml":
        Path("block.yaml").write_text(block.text, encoding="utf-8")
        is_whole = "encoder" in yaml.safe_load(block.text)
        command = "adapt block.yaml --out out" if is_whole else "fit my_config.yaml --config block.yaml"
        check(["pmh", *command.split()])
    elif block.language == "json":
        json.loads(block.text)
    elif block.language != "text":
        pytest.fail(f"The test cannot run a block of {block.language!r}. If it is not code, open it with ```text.")


def run_python(block, names):
    def shortened(trainer, make, **options):
        make(trainer, **options | {"accelerator": "cpu"})  # as it is written, for Lightning to check
        make(trainer, **options | {"accelerator": "cpu", "max_epochs": 1, "devices": 1, "strategy": "auto"})

    def short_study(*args, **options):
        return study(*args, **options | {"seeds": 1, "arms": ["erm", "matched"]})

    with (
        patch.object(Trainer, "__init__", partialmethod(shortened, Trainer.__init__)),
        patch("pmh_lightning.study.study", short_study),
    ):
        exec(block.text, names)


def python_of(name):
    return [block for block in blocks_of(ROOT / name) if block.language == "python"]


@pytest.mark.usefixtures("_as_the_reader")
@pytest.mark.parametrize("page", _WITH_BLOCKS, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_a_pages_snippets_run(page):
    names = my_project.names()
    for block in blocks_of(page):
        try:
            run(block, names)
        except BaseException as error:
            error.add_note(f"In the block at {page.relative_to(ROOT)}:{block.line}")
            raise


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("", "print(1)"),
        ("bash", "make docs"),
        ("bash", "pmh study har --out out --data.rot DIR"),
        ("bash", "python -m benchmarks.shifts --ot out"),
    ],
)
def test_a_block_that_is_wrong_or_of_an_unknown_kind_fails(language, text):
    with pytest.raises((pytest.fail.Exception, AssertionError, SystemExit)):
        run(Block(language, None, text, 1), {})


def test_the_readmes_snippet_trains_a_module():
    run_python(python_of("README.md")[0], names := my_project.names())
    assert names["trainer"].callback_metrics["pmh/penalty"] > 0
    assert (weights(names["model"]) != weights(my_project.MyModule())).any()


def test_the_readmes_picture_is_drawn_with_less_drift_under_pmh():
    figure = runpy.run_path(str(ROOT / "docs/picture.py"))["draw"]("drift.png", epochs=2)
    plain, _, pmh = (float(re.search(r"drift ([\d.]+)", axes.get_xlabel())[1]) for axes in figure.axes[1:])
    assert 0 < pmh < plain
    assert Path("drift.png").stat().st_size < 100_000


def test_the_plain_and_the_fabric_loop_train_to_the_callbacks_weights():
    names = {"loader": loader(200), "nuisance": Transform(wobble)}
    expected = fit(Net(), PMHCallback(Transform(wobble)), data=names["loader"])
    for block in python_of("docs/plain_pytorch.md")[:2]:
        names["model"] = Net()
        torch.manual_seed(5)
        exec(block.text, names)
        assert_same_training(names["model"], expected)


def test_the_preflight_stops_the_nuisance_that_changes_the_label_as_the_page_shows(capsys):
    code, output = blocks_of(ROOT / "docs/when_not.md")
    exec(code.text, {})
    assert capsys.readouterr().out == output.text
