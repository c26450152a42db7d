import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _on_the_test_cluster(monkeypatch):
    if "PMH_TEST_CLUSTER" not in os.environ:
        pytest.skip(
            "They take minutes, and need a SLURM of their own: tests/cluster/with_slurm.sh pytest tests/cluster"
        )
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
