from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from pmh_lightning._engine import (
    Call,
    Handler,
    Names,
    Observations,
    Plan,
    as_function,
    layers_before_features,
    side_pass,
    without_fused_recurrence,
)
from pmh_lightning._probing.evaluation import EvaluationCallback
from pmh_lightning._probing.perturbation import perturbing
from pmh_lightning.errors import PMHError
from pmh_lightning.metrics import functional
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.randomness import generator_for

PREFIX = "profile/"

_MOST_ROWS, _FEWEST_ROWS = 64, 2
#: Each probe is a backward pass, so large inputs get fewer samples.
_MOST_NUMBERS = 2**18
_PROBES = 10


class Profile(EvaluationCallback):
    """Logs drift by layer and the Jacobian's norm, from the first batch alone, so that they cost little."""

    _first_call_only = True

    def __init__(self, shift: Nuisance, names: Names, seed: int) -> None:
        super().__init__(shift, names)
        self._seed = seed
        self._values: dict[str, float] = {}

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pl_module.log_dict({PREFIX + name: value for name, value in self._values.items()})

    on_test_epoch_end = on_validation_epoch_end

    def _approve(self, plan: Plan, observations: Observations) -> None:
        self._layers = [*layers_before_features(plan, observations.visits), *plan.taps]
        self._rows = min(max(_MOST_NUMBERS // observations.at_sites[None][0].numel(), _FEWEST_ROWS), _MOST_ROWS)

    def _handler(self, trainer: Trainer, batch: Any, batch_idx: int, dataloader_idx: int) -> Handler | None:
        self._generator = generator_for(trainer.lightning_module.device, self._seed, "profile")
        return None if batch_idx or dataloader_idx else self._measured

    @contextmanager
    def _measured(self, plan: Plan, call: Call) -> Iterator[Call]:
        spare = call.copy()
        yield call  # first, so that a projection inside this callback has found its encoder
        passes, clean = side_pass(plan.reading(*self._layers), spare)
        pairs = zip(passes.taps, clean, passes.second(perturbing(self.nuisance, self._generator)), strict=True)
        self._values = {f"drift/{tap.label}": float(functional.drift(*pair)) for tap, *pair in pairs}
        for name, tap in (("jacobian_norm", plan.taps[-1]), ("output_jacobian_norm", plan.head)):
            # An encoder without a gradient to its input can still be studied.
            with suppress(PMHError), without_fused_recurrence(plan.model):
                if tap is not None:
                    function, x, rows = as_function(plan, spare, tap, self._rows)
                    self._values[name] = float(functional.jacobian_norm(function, x, _PROBES)) * (len(x) / rows) ** 0.5
