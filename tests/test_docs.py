import re
from pathlib import Path

from tests.support import Net, loader, weights

ROOT = Path(__file__).parents[1]


def test_every_row_of_the_support_table_names_a_test_that_exists():
    tests = set(re.findall(r"^def test_(\w+)", "".join(p.read_text() for p in ROOT.glob("tests/**/*.py")), re.M))
    rows = [line for line in (ROOT / "docs/support.md").read_text().splitlines() if re.match(r"\| (?!case )", line)]
    assert len(rows) > 50
    assert {row.split("|")[-2].strip(" `") for row in rows} <= tests


def test_the_readmes_snippet_trains_a_module():
    snippet = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    names = {"model": Net(), "data": loader()}
    exec(snippet, names)
    assert names["trainer"].callback_metrics["pmh/penalty"] > 0
    assert (weights(names["model"]) != weights(Net())).any()


def test_every_link_between_pages_leads_to_a_file_and_a_heading():
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*\.md|)(?:#([\w-]+))?\)", page.read_text()):
            text = (page.parent / path if path else page).read_text()
            headings = {
                re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in re.findall(r"^#+ (.+)", text, re.M)
            }
            assert not anchor or anchor in headings, f"{page.name}: {path}#{anchor}"
