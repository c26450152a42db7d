"""A lazy layer makes its weights in its first call, which cannot be undone."""

from torch import nn

from pmh_lightning.errors import PMHError


def has_lazy_layers(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()]))


def refuse_lazy_layers(module: nn.Module, name: str) -> None:
    if has_lazy_layers(module):
        raise PMHError(f"{name} has lazy layers with no size yet. Run one batch through it first.")
