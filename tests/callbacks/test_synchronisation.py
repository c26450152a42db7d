"""A step must not make the host wait for the device."""

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from pmh_lightning import PMHCallback
from pmh_lightning.nuisance import InPixels, Isotropic, Subspace, Transform
from tests.callbacks.test_schemes import schemes
from tests.support import Net, fit, loader, wobble

NUISANCES = {
    "pixels": (InPixels(Isotropic(0.1), std=0.1, mean=0.5, clamp=(0, 1)), "matched"),
    "subspace": (Subspace(torch.eye(6)[:2], 0.1), "matched"),
    "transform": (Transform(wobble), "wrong"),
}
cases = pytest.mark.parametrize("nuisance", NUISANCES)
layers = pytest.mark.parametrize("layer", [nn.BatchNorm1d(8), nn.Dropout()])
# These read a value, or have a shape that depends on one.
READING = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "is_nonzero", "repeat_interleave"}


class Reads(TorchDispatchMode):
    """Counts the operations that would wait for a GPU. Generator states are bytes, and live on the host."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += operation.overloadpacket.__name__ in READING and args[0].dtype != torch.uint8
        return operation(*args, **(kwargs or {}))


class DuringSteps(L.Callback):
    """Steps 2 to 10: after the first, which inspects the model, and before the logs are written."""

    def __init__(self, start, stop):
        self.actions = {2: start, 11: stop}

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.actions.get(batch_idx, lambda: None)()


def train(layer, nuisance, scheme, watch, data, **options):
    nuisance, arm = NUISANCES[nuisance]
    callback = PMHCallback(nuisance, arm=arm, scheme=scheme, cap=0.3)
    fit(Net(layer), watch, callback, data=data, max_epochs=1, **options)


@schemes
@cases
@layers
def test_a_step_reads_no_value_that_a_plain_one_does_not(layer, nuisance, scheme):
    def watching(reads):
        return DuringSteps(reads.__enter__, lambda: reads.__exit__(None, None, None))

    class Reading(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *args):
            outputs["loss"].item()

    plain, control, found = Reads(), Reads(), Reads()
    fit(Net(layer), watching(plain), data=loader(96), max_epochs=1)
    fit(Net(layer), watching(control), Reading(), data=loader(96), max_epochs=1)
    train(layer, nuisance, scheme, watching(found), loader(96))
    assert found.count == plain.count == control.count - 9


@pytest.mark.gpu
@schemes
@cases
@layers
def test_a_step_never_waits_for_a_gpu(layer, nuisance, scheme):
    data = [[column.cuda() for column in batch] for batch in loader(96)]
    watch = DuringSteps(lambda: torch.cuda.set_sync_debug_mode("error"), lambda: torch.cuda.set_sync_debug_mode(0))
    try:
        train(layer, nuisance, scheme, watch, iter(data), accelerator="cuda", devices=1)
    finally:
        torch.cuda.set_sync_debug_mode(0)
