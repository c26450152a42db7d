import re
from pathlib import Path

import pytest

from pmh_lightning.cli import main


def test_every_built_in_task_is_listed_with_its_data(capsys):
    main(["tasks"])
    printed = capsys.readouterr().out
    names = sorted(path.stem for path in (Path(__file__).parents[1] / "configs").glob("*.yaml"))
    assert re.findall(r"(?m)^(\w+)  +\w", printed) == names
    assert re.search(r"market1501 +Person re-identification.*\n +data: Market-1501", printed)


def test_an_argument_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["tasks", "digits"])
    assert "unrecognized arguments: digits" in capsys.readouterr().err
