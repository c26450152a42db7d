from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from pmh_lightning._core.randomness import generator_for
from pmh_lightning.callbacks.call import Call
from pmh_lightning.callbacks.evaluation import EvaluationCallback, Names
from pmh_lightning.callbacks.injection import perturbing
from pmh_lightning.callbacks.plan import Plan
from pmh_lightning.callbacks.probe import Findings
from pmh_lightning.callbacks.repeats import repeat_state
from pmh_lightning.callbacks.sensitivity import as_function, head_of, pass_aside, without_fused_recurrence
from pmh_lightning.callbacks.stages import stages_before_features
from pmh_lightning.callbacks.watcher import Handler, first_call_only
from pmh_lightning.errors import PMHError
from pmh_lightning.metrics import functional
from pmh_lightning.nuisance import Nuisance

PREFIX = "profile/"

_MOST_ROWS, _FEWEST_ROWS = 64, 2
#: Each probe is a backward pass, so large inputs get fewer rows.
_MOST_NUMBERS = 2**18
_PROBES = 10


class Profile(EvaluationCallback):
    """Logs drift by layer and the Jacobian's norm, from the first batch alone, so that they cost little."""

    def __init__(self, shift: Nuisance, names: Names, seed: int) -> None:
        super().__init__(shift, names)
        self._seed = seed
        self._values: dict[str, float] = {}

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pl_module.log_dict({PREFIX + name: value for name, value in self._values.items()})

    on_test_epoch_end = on_validation_epoch_end

    def _approve(self, plan: Plan, findings: Findings) -> None:
        self._layers = [*stages_before_features(plan, findings.visits), *plan.taps]
        self._rows = min(max(_MOST_NUMBERS // findings.injected[None][0].numel(), _FEWEST_ROWS), _MOST_ROWS)

    def _handler(self, trainer: Trainer, batch: Any, batch_idx: int, dataloader_idx: int) -> Handler | None:
        self._generator = generator_for(trainer.lightning_module.device, self._seed, "profile")
        return None if batch_idx or dataloader_idx else first_call_only(self._measured)

    @contextmanager
    def _measured(self, plan: Plan, call: Call) -> Iterator[Call]:
        if repeat_state.current is None:
            passes, clean = pass_aside(plan, call, self._layers)
            pairs = zip(clean, passes.repeat(perturbing(self.nuisance, self._generator)), strict=True)
            self._values = {
                f"drift/{tap.label}": float(functional.drift(*pair))
                for tap, pair in zip(self._layers, pairs, strict=True)
            }
            for name, tap in (("jacobian_norm", plan.taps[-1]), ("output_jacobian_norm", head_of(plan))):
                # An encoder without a gradient to its input can still be studied.
                with suppress(PMHError), without_fused_recurrence(plan.model):
                    if tap is not None:
                        function, x, rows = as_function(plan, call, tap, self._rows)
                        self._values[name] = (
                            float(functional.jacobian_norm(function, x, _PROBES)) * (len(x) / rows) ** 0.5
                        )
        yield call
