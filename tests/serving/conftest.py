from unittest.mock import patch

import pytest


@pytest.fixture(scope="package", autouse=True)
def _figures_are_made_but_not_drawn():
    """Drawing a report's figures takes longer than these studies train."""
    with patch("pmh_lightning.report.page._embedded", return_value=""):
        yield
