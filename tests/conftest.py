import os

import pytest
import torch
from hypothesis import settings

# The search for doctests must not import these. The first is a script for checkouts of earlier versions, and the
# second installs a device, after which the process can no longer be forked.
collect_ignore = ["stored/write.py", "devices/checks.py"]

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")

# The models here are too small to gain from threads, and a process that has used them cannot be forked.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # for the commands that tests start


@pytest.fixture(autouse=True)
def _seeded_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    monkeypatch.delenv("PL_SEED_WORKERS", raising=False)
    torch.manual_seed(0)


def pytest_collectstart():
    """Layers that a test takes as parameters get their weights when its file is imported, before any fixture runs."""
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("it needs a GPU")
