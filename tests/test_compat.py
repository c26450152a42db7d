"""Each private attribute of another library that the package relies on still does what it is taken to do."""

import pickle
import re
import warnings
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import pytest
import submitit
import torch
from jsonargparse import ArgumentParser
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torchmetrics import SumMetric

from pmh_lightning import _compat
from tests.support import History, Net, exact, fit, loader, trainer


def test_the_base_classes_cover_torchs_layers():
    assert all(issubclass(kind, _compat.AnyBatchNorm) for kind in (nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm))
    assert all(issubclass(kind, _compat.AnyConvolution) for kind in (nn.Conv1d, nn.ConvTranspose2d))


def test_a_module_reads_its_tensors_submodules_and_hooks_from_the_tables():
    module, x = nn.BatchNorm1d(2).eval(), torch.ones(1, 2)
    _compat.parameter_table(module)["bias"] = _compat.buffer_table(module)["running_mean"] = x[0]
    _compat.submodule_table(module)["child"] = child = nn.Identity()
    assert torch.equal(module(x), x)
    assert module.child is child
    module.register_forward_pre_hook(min), module.register_forward_hook(max)
    assert [list(table.values()) for table in _compat.forward_hook_tables(module)] == [[min], [max]]


def test_writes_in_place_are_counted_and_seen_by_a_dispatch_mode():
    class Writes(_compat.DispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            written.extend(_compat.written_arguments(operation, args, kwargs or {}))
            return operation(*args, **kwargs or {})

    a, b, written = torch.ones(2), torch.ones(2), []
    with Writes():
        a.add_(b), a + b, torch.mul(a, a, out=b)
    assert list(map(id, written)) == [id(a), id(b)]
    assert (_compat.version_of(a), _compat.version_of(a + b)) == (1, 0)


def test_a_compiled_module_gives_back_its_original_and_its_names_and_its_refusal_is_known():
    inner = nn.Linear(1, 1)
    outer = torch.compile(nn.Sequential(torch.compile(inner, backend="eager")), backend="eager")
    assert _compat.uncompiled(_compat.uncompiled(outer)[0]) is inner
    assert list(map(_compat.uncompiled_name, outer.state_dict())) == ["0.weight", "0.bias"]
    with pytest.raises(RuntimeError) as caught:
        torch.compile(lambda x: torch.compiler.disable(abs)(x), backend="eager", fullgraph=True)(torch.ones(1))
    assert _compat.is_forbidden_graph_break(caught.value)


def test_the_transfer_hook_is_run_and_the_users_sampler_is_found():
    class Doubling(Net):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch * 2

    assert _compat.before_batch_transfer(Doubling(), 3) == 6
    assert _compat.unwrapped_sampler(DistributedSamplerWrapper(own := [2, 0], num_replicas=1, rank=0)) is own


def test_a_logging_step_is_one_at_which_lightning_logs():
    class Noting(L.Callback):
        def on_train_batch_end(self, trainer, *args):
            steps.append(_compat.is_logging_step(trainer))

    steps = []
    fit(Net(), Noting(), log_every_n_steps=2, accumulate_grad_batches=2)
    assert steps == [False, False, False, True] * 2


def test_logging_falls_back_to_the_public_way(monkeypatch, tmp_path):
    def logged(name):
        history, logger = History(), CSVLogger(tmp_path, name)
        fit(Net(), exact(), history, logger=logger, log_every_n_steps=2)
        lines = Path(logger.log_dir, "metrics.csv").read_text().splitlines()
        return history["penalty"], [dict(zip(lines[0].split(","), row.split(","), strict=True)) for row in lines[1:]]

    def without_internals(trainer, values):
        _compat.log_step_values(SimpleNamespace(lightning_module=trainer.lightning_module), values)

    penalties, rows = logged("private")
    monkeypatch.setattr("pmh_lightning.callbacks.step_log.log_step_values", without_internals)
    public_penalties, public_rows = logged("public")
    assert public_penalties == pytest.approx(penalties)
    assert [(r["step"], r["pmh/penalty"]) for r in public_rows] == [(r["step"], r["pmh/penalty"]) for r in rows]
    assert _compat.is_logging_step(SimpleNamespace(log_every_n_steps=2, global_step=4))


def test_a_metric_that_is_marked_does_not_warn():
    _compat.mark_updated(metric := SumMetric())
    with warnings.catch_warnings(action="error"):
        assert metric.compute() == 0


def test_a_parsers_options_are_listed():
    (parser := ArgumentParser()).add_argument("--a.b")
    assert _compat.option_keys(parser) == ["help", "a.b"]


@pytest.mark.filterwarnings("ignore:LightningCLI's args")
def test_lightning_cli_calls_the_methods_that_are_overridden():
    class Model(Net):
        def __init__(self, lr: float = 0.1):
            super().__init__(lr=lr)

    class CLI(_compat.CLIInternals, LightningCLI):
        sets_seed = False

        def fit(self, **options):
            pass

    torch.save({"hyper_parameters": {"lr": 0.5}}, "model.ckpt")
    cli = CLI(Model, args=["fit", "--seed_everything=7", "--ckpt_path=model.ckpt"])
    assert cli.setting(cli.config, "model.lr") == 0.5
    assert "ckpt_path" in _compat.option_keys(cli.parser_of("fit"))
    assert torch.initial_seed() != 7


def test_a_trainer_loads_an_hpc_checkpoint_only_when_asked_and_can_still_be_pickled(monkeypatch):
    (saver := trainer()).fit(Net(), loader())
    saver.save_checkpoint("hpc_ckpt_1.ckpt")
    monkeypatch.setenv("SLURM_NTASKS", "1")
    _compat.load_only_given_checkpoints(careful := trainer())
    _compat.name_requeue_checkpoint(careful, "own.ckpt")
    careful = pickle.loads(pickle.dumps(careful))
    for one, given, loads in ((trainer(), None, True), (careful, None, False), (careful, "hpc", True)):
        one.test(Net(), loader(), ckpt_path=given, verbose=False)
        assert (one.ckpt_path is not None) == loads


def test_a_trainer_can_be_told_to_leave_samplers_alone():
    parallel = trainer(devices=2, strategy="ddp")
    assert parallel._data_connector._requires_distributed_sampler(loader())
    _compat.show_every_rank_every_row(parallel)
    assert not parallel._data_connector._requires_distributed_sampler(loader())


def test_submitit_lists_its_parameters():
    assert {"time", "partition", "cpus_per_gpu"} <= _compat.slurm_parameters(submitit.SlurmExecutor)


def test_no_other_file_uses_what_is_kept_here():
    root = Path(_compat.__file__).parent
    private = set(re.findall(r"(?<!self)\.(_[a-z]\w+)", Path(_compat.__file__).read_text())) - {"_callback_metrics"}
    pattern = re.compile(
        rf"(?<!self)\.({'|'.join(private)})\b|(torch|lightning|jsonargparse)[.\w]*(?<!pmh_lightning)\._[a-z]"
    )
    lines = [(path.name, line) for path in root.rglob("*.py") for line in path.read_text().splitlines()]
    assert [
        hit for hit in lines if hit[0] != "_compat.py" and "pmh_lightning" not in hit[1] and pattern.search(hit[1])
    ] == []


def test_batch_norm_hands_back_the_statistics_of_the_batch():
    x, layer = torch.randn(5, 3, 4), nn.BatchNorm1d(3, eps=0.1)
    running = torch.zeros(3), torch.ones(3)
    output, mean, inverse_std = _compat.batch_norm_with_statistics(x, *running, layer.weight, layer.bias, 0.1, 0.1)
    torch.testing.assert_close((output, *running), (layer(x), layer.running_mean, layer.running_var))
    torch.testing.assert_close((mean, inverse_std), (x.mean((0, 2)), (x.var((0, 2), correction=0) + 0.1).rsqrt()))
