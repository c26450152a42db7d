"""Every private attribute of torch, Lightning, torchmetrics, jsonargparse and submitit that this package uses.

They may change in any release of those libraries, so each is used here alone, and each has a test of its own.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.utils import _python_dispatch

#: The base classes of every BatchNorm, of every convolution, and of a mode that sees each of torch's operations.
AnyBatchNorm = _BatchNorm
AnyConvolution = _ConvNd
DispatchMode = _python_dispatch.TorchDispatchMode


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The dict that holds the module's own parameters. Unlike ``setattr``, it takes any tensor and runs no hook."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def submodule_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def forward_hook_tables(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The hooks that run before ``forward``, and those that run after it."""
    return module._forward_pre_hooks, module._forward_hooks


#: How often a tensor has been changed in place, not counting changes through ``tensor.data``.
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")


def batch_norm_with_statistics(
    x: Tensor, running_mean: Any, running_var: Any, weight: Any, bias: Any, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """What ``batch_norm`` gives in training, and the mean and 1 / sqrt(variance + eps) that its kernel has found."""
    uses_cudnn = torch.backends.cudnn.enabled
    found = torch._batch_norm_impl_index(x, weight, bias, running_mean, running_var, True, momentum, eps, uses_cudnn)
    return found[0], found[1], found[2]


def written_arguments(operation: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Iterator[Any]:
    """The arguments that an operation, as a ``DispatchMode`` is given it, changes in place."""
    schema = getattr(operation, "_schema", None)  # a higher-order operator has none
    if schema is not None and schema.is_mutable:
        for index, argument in enumerate(schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                yield args[index] if index < len(args) else kwargs.get(argument.name)


def uncompiled(module: Any) -> Any:
    """The module that ``torch.compile`` has wrapped, or else the module itself."""
    return getattr(module, "_orig_mod", module)


def uncompiled_name(name: str) -> str:
    """The dotted name that a submodule or a weight has without ``torch.compile``."""
    return name.replace("._orig_mod", "").removeprefix("_orig_mod.")


def unwrapped_name(name: str) -> str:
    """The dotted name that a submodule has without the wrappers of ``torch.compile``, FSDP and its checkpointing."""
    wrappers = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
    return ".".join(part for part in name.split(".") if part not in wrappers)


def has_sharded_parameters(module: nn.Module) -> bool:
    """Whether either generation of FSDP holds this module's own parameters, and swaps them as it gathers them."""
    return "_is_fsdp_managed_module" in vars(module)


def is_in_sharded_forward(unit: Any) -> bool:
    """Whether FSDP has begun the forward pass of a module that it gathers as a whole, and has not ended it."""
    if hasattr(type(unit), "_get_fsdp_state"):
        return unit._get_fsdp_state()._training_state.name == "FORWARD"
    return unit.training_state.name == "FORWARD_BACKWARD"


def end_sharded_forward(unit: Any) -> None:
    """Do what FSDP does when that forward pass returns, which is chiefly to free the other ranks' weights."""
    if hasattr(type(unit), "_get_fsdp_state"):
        unit._get_fsdp_state()._modules_to_run_forward.clear()
        unit._get_fsdp_state()._post_forward(unit, (), None)
    else:
        from torch.distributed.fsdp._runtime_utils import _post_forward, _post_forward_reshard

        # It hooks the output for the backward pass, and would forget the earlier hooks if that needed no gradient.
        _post_forward(unit, unit._handle, _post_forward_reshard, unit, None, torch.empty(0, requires_grad=True))


def gathering_in_backward(unit: Any, x: Tensor) -> Tensor:
    """Have FSDP gather the unit's weights when a gradient reaches ``x``, as it does for the unit's output."""
    if hasattr(type(unit), "_get_fsdp_state"):
        return unit._get_fsdp_state()._register_pre_backward_hook(x)
    from torch.distributed.fsdp._runtime_utils import _register_pre_backward_hooks

    return _register_pre_backward_hooks(unit, unit, x, unit._handle)


def is_forbidden_graph_break(error: BaseException) -> bool:
    """Whether this is what ``torch.compile(fullgraph=True)`` raises."""
    return isinstance(error, torch._dynamo.exc.Unsupported)


def before_batch_transfer(module: Any, batch: Any) -> Any:
    """Run the ``on_before_batch_transfer`` hook of the DataModule or of the module, whichever Lightning would."""
    return module._on_before_batch_transfer(batch)


#: With this method, Fabric's wrapper makes its outputs refuse any backward pass but ``fabric.backward``.
FABRIC_BACKWARD_CHECK = "_register_backward_hook"


def unwrapped_sampler(sampler: Any) -> Any:
    """The user's own sampler, which Lightning wraps under DDP."""
    return getattr(getattr(sampler, "dataset", None), "_sampler", sampler)


def is_logging_step(trainer: Any) -> bool:
    """Whether Lightning writes its logs after this batch, and so waits for the device anyway."""
    try:
        return trainer._logger_connector.should_update_logs and not trainer.fit_loop._should_accumulate()
    except AttributeError:
        return trainer.log_every_n_steps > 0 and trainer.global_step % trainer.log_every_n_steps == 0


def log_step_values(trainer: Any, values: Mapping[str, Tensor]) -> None:
    """Hand values to the loggers and to other callbacks, in the way that LearningRateMonitor hands over its own.

    ``LightningModule.log`` revisits every metric logged so far on each call, which costs a small model more than its
    whole step. It is used only if Lightning no longer has the attributes that are needed here.
    """
    try:
        tables = trainer._logger_connector._callback_metrics, trainer._logger_connector._logged_metrics
        step = trainer.fit_loop.epoch_loop._batches_that_stepped
    except AttributeError:
        trainer.lightning_module.log_dict(dict(values), on_step=True, on_epoch=False, batch_size=1)
        return
    for table in tables:
        table.update(values)
    if trainer.loggers and is_logging_step(trainer):
        numbers = {name: float(value) for name, value in values.items()}
        for logger in trainer.loggers:
            logger.log_metrics(numbers, step=step)


def load_only_given_checkpoints(trainer: Any) -> None:
    """Under SLURM, a Trainer that is given no checkpoint would load any ``hpc_ckpt_*.ckpt`` in its root folder."""
    connector = trainer._checkpoint_connector
    connector._parse_ckpt_path = partial(_given_checkpoint, connector)  # a closure could not be pickled for spawning


def _given_checkpoint(connector: Any, stage: Any, path: Any, model_provided: bool, model_connected: bool) -> Any:
    if path is None and model_provided:
        return None
    return type(connector)._parse_ckpt_path(connector, stage, path, model_provided, model_connected)


def name_requeue_checkpoint(trainer: Any, path: str) -> None:
    """Say where the Trainer saves its state when SLURM's signal makes it requeue its job."""
    trainer._checkpoint_connector.hpc_save_path = partial(_same_path, path)


def _same_path(path: str, root_folder: str) -> str:
    return path


def show_every_rank_every_row(trainer: Any) -> None:
    """Switch ``use_distributed_sampler`` off in a Trainer that exists already."""
    trainer._accelerator_connector.use_distributed_sampler = False


def slurm_parameters(executor_class: Any) -> set[str]:
    """The names that submitit's ``SlurmExecutor.update_parameters`` takes."""
    return executor_class._valid_parameters()


def mark_updated(metric: Any) -> None:
    """Keep a metric that has seen no data from warning when it is computed."""
    metric._update_count += 1


def option_keys(parser: Any) -> list[str]:
    """The dotted key of each of a jsonargparse parser's options."""
    return [action.dest for action in parser._actions]


class CLIInternals:
    """Gives public names to the private methods of LightningCLI. It goes before that class among the bases."""

    #: Whether the global seed is set as soon as the arguments are parsed.
    sets_seed = True

    def setting(self: Any, config: Any, key: str) -> Any:
        """The value at a dotted key of the subcommand's config."""
        return self._get(config, key)

    def parser_of(self: Any, subcommand: str | None) -> Any:
        return self._parser(subcommand)

    def apply_checkpoint(self) -> None:
        """Put the hyperparameters of the checkpoint at ``ckpt_path`` into the model's config."""
        super()._parse_ckpt_path()  # type: ignore[misc]

    def _parse_ckpt_path(self) -> None:
        self.apply_checkpoint()

    def _set_seed(self) -> None:
        if self.sets_seed:
            super()._set_seed()  # type: ignore[misc]
