import multiprocessing
import pickle
from pathlib import Path

import pytest
import torch

from pmh_lightning._engine.layers.fused import without_fused_recurrence
from pmh_lightning.study.running.numerics import Numerics
from tests.study.test_study import run

MIXES = [
    "backends.cudnn.conv.fp32_precision = 'ieee'",
    "backends.fp32_precision = 'tf32'; backends.cudnn.rnn.fp32_precision = 'ieee'",
    "backends.cuda.matmul.fp32_precision = 'tf32'; backends.cudnn.allow_tf32 = False",
    "set_float32_matmul_precision('medium'); backends.cuda.matmul.fp32_precision = 'ieee'",
    "set_float32_matmul_precision('high'); use_deterministic_algorithms(True, warn_only=True)",
]


def in_a_new_process(function):
    """torch has no way to take a precision setting back."""
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join()
    assert process.exitcode == 0


def in_force():
    cudnn, mkldnn = torch.backends.cudnn, torch.backends.mkldnn
    owners = cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul, mkldnn.conv, mkldnn.rnn, mkldnn.matmul
    return [owner.fp32_precision for owner in owners], torch.is_deterministic_algorithms_warn_only_enabled()


@pytest.mark.parametrize("mix", MIXES)
def test_another_process_gets_any_mix_of_old_and_new_precision_settings(mix):
    def send():
        exec(mix, dict(vars(torch)))
        Path("sent").write_bytes(pickle.dumps((Numerics.current(), in_force())))

    def receive():
        numerics, expected = pickle.loads(Path("sent").read_bytes())
        assert in_force() != expected
        numerics.apply()
        assert in_force() == expected

    in_a_new_process(send)
    in_a_new_process(receive)


def test_a_study_and_a_recurrent_models_pass_run_under_the_new_settings():
    def work():
        exec(f"{MIXES[0]}; {MIXES[3]}", dict(vars(torch)))
        assert len(run(seeds=1).runs) == 2
        with without_fused_recurrence(torch.nn.GRU(2, 2)):
            assert not torch.backends.cudnn.enabled
        assert torch.backends.cudnn.enabled

    in_a_new_process(work)
