"""What the pages say of the repository. MkDocs checks their own links, in its strict build."""

import re
import tomllib

import pytest

from pmh_lightning.cli.configs import built_in_configs
from tests.docs.pages import PAGES, ROOT


def read(name):
    return (ROOT / name).read_text(encoding="utf-8")


def test_every_row_of_the_support_table_names_a_test_that_exists():
    tests = set(re.findall(r"^def test_(\w+)", "".join(map(read, ROOT.glob("tests/**/*.py"))), re.M))
    rows = [line for line in read("docs/support.md").splitlines() if re.match(r"\| (?!case )", line)]
    assert len(rows) > 50
    assert {row.split("|")[-2].strip(" `") for row in rows} <= tests


def test_every_link_leads_to_a_file_and_a_heading_as_github_names_it():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*\.md|)(?:#([\w-]+))?\)", read(page)):
            titles = re.findall(r"^#+ (.+)", read(page.parent / path if path else page), re.M)
            headings = {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}
            assert not anchor or anchor in headings, f"{page.name}: {path}#{anchor}"


def test_the_reference_has_every_module_with_public_names():
    files = (path for path in ROOT.glob("pmh_lightning/**/*.py") if re.search("^__all__", read(path), re.M))
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in files}
    modules = {module for module in modules if "._" not in module}
    shown = set(re.findall(r"^::: (\S+)", "".join(map(read, PAGES)), re.M))
    assert modules - shown <= {"pmh_lightning"}  # which exports what other modules show


def test_the_architecture_page_has_the_layers_that_are_enforced():
    (contract, *_) = tomllib.loads(read("pyproject.toml"))["tool"]["importlinter"]["contracts"]
    rows = re.findall(r"^\| (`.+?) \|", read("docs/architecture.md").partition("## The layers")[2], re.M)
    assert [set(re.findall(r"\w+", row)) for row in rows] == [set(re.findall(r"\w+", x)) for x in contract["layers"]]


def test_the_page_of_tasks_names_every_built_in_config():
    assert built_in_configs().keys() <= set(re.findall(r"\w+", read("docs/tasks.md")))


def test_the_tables_of_measured_figures_are_those_of_the_result_files():
    pages = pytest.importorskip("benchmarks.pages")
    tables = dict(pages.tables())
    marked = [page for page in pages.PAGES if "<!-- table: " in read(page)]
    assert marked
    for page in marked:
        assert pages.filled(read(page), tables) == read(page), "Run python -m benchmarks.pages."
