"""Strategies that split the model's parameters between processes."""

from lightning.pytorch import Trainer

from pmh_lightning.errors import PMHError

_SHARDING_STRATEGIES = {
    "FSDPStrategy": "FSDP",
    "XLAFSDPStrategy": "FSDP",
    "ModelParallelStrategy": "ModelParallelStrategy (FSDP2 and tensor parallelism)",
    "DeepSpeedStrategy": "DeepSpeed",
}


def refuse_sharding(trainer: Trainer, client: str) -> None:
    for kind in type(trainer.strategy).__mro__:
        if kind.__name__ in _SHARDING_STRATEGIES:
            raise PMHError(
                f"{client} does not support {_SHARDING_STRATEGIES[kind.__name__]}: sharded parameters "
                "are gathered in an order that a second, partial pass would upset. Use strategy='ddp'."
            )
