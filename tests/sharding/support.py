"""Two real processes that each hold half of a model: over NCCL where there are two GPUs, and over gloo elsewhere."""

import os
import socket
import warnings

import lightning as L
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel

from pmh_lightning.errors import PMHWarning
from tests.support import QUIET

HAS_GPUS = torch.cuda.device_count() >= 2


def on_two_ranks(function, *args):
    """Run ``function`` in both, where it may make any number of Trainers. An error in either fails the test."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    method = "spawn" if HAS_GPUS else "fork"
    torch.multiprocessing.start_processes(_as_rank, (port, function, args), nprocs=2, start_method=method)


def _as_rank(rank, port, function, args):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    warnings.simplefilter("error", PMHWarning)
    function(*args)
    torch.distributed.barrier()


def sharded_trainer(strategy, *callbacks, **options):
    defaults = {"accelerator": "cuda" if HAS_GPUS else "cpu", "devices": 2, "max_epochs": 2}
    return L.Trainer(
        strategy=strategy, callbacks=list(callbacks), plugins=[LightningEnvironment()], **defaults | QUIET | options
    )


def fsdp2(**options):
    return ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1, **options)


class FSDP1(FSDPStrategy):
    """Lightning offers it for GPUs alone, but torch runs it on a CPU that is named as the device."""

    def _setup_model(self, model):
        if HAS_GPUS:
            return super()._setup_model(model)
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


def gathered(trainer):
    """The whole state, on the CPU."""
    model = trainer.strategy.model
    if isinstance(model, FullyShardedDataParallel):
        with FullyShardedDataParallel.summon_full_params(model):
            return {
                name.replace("_fsdp_wrapped_module.", ""): p.detach().cpu().clone()
                for name, p in model.named_parameters()
            }
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return {name: x.cpu() for name, x in state.items()}
