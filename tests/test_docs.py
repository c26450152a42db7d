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
