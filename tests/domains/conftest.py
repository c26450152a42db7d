import pytest
from matplotlib.figure import Figure


@pytest.fixture(autouse=True)
def _figures_are_made_but_not_drawn(monkeypatch):
    """Drawing a report's figures takes longer than most of these studies train, and tests/study covers it."""
    monkeypatch.setattr(Figure, "savefig", lambda *arguments, **options: None)
