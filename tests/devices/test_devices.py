"""Runs ``checks.py`` on each device that is not the CPU, in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils import backend_registration

CAN_SIMULATE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")


@pytest.mark.parametrize("device", ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_everything_runs_off_the_cpu(device):
    if device == "simulated" and not CAN_SIMULATE:
        pytest.skip("this torch has no backends in Python")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("checks.py")]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "simulated" else {}
    done = subprocess.run(command, env=os.environ | hidden | {"PMH_DEVICE": device}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:]
