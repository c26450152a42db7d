from typing import Any

from torch import Tensor

from pmh_lightning.callbacks.labelled import estimate_signal
from pmh_lightning.callbacks.rehearsal import Rehearsal
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import Nuisance, PerPosition, Subspace
from pmh_lightning.nuisance.controls import Arm, Signal, nuisance_for_arm
from pmh_lightning.nuisance.files import as_plain, from_plain
from pmh_lightning.nuisance.placed import map_placements, placements


class ArmNuisance:
    """What an arm perturbs with, and the signal directions that it may need, by layer."""

    def __init__(self, arm: Arm, signal: Tensor | Signal | None) -> None:
        if isinstance(signal, Nuisance):
            if not isinstance(signal.nuisance if isinstance(signal, PerPosition) else signal, Subspace):
                raise PMHError(f"signal: got {signal!r}. Give a tensor of directions, or a Subspace.")
        elif signal is not None:
            signal = Subspace(signal, 1.0)
        self._arm, self.given_signal = arm, signal
        self.signals: dict[str, Signal] = {}

    def lacks_signal(self) -> bool:
        return self._arm == "signal" and self.given_signal is None and not self.signals

    def find_signal(self, rehearsal: Rehearsal, nuisance: Nuisance, seed: int) -> None:
        places = {place.layer or "": place for place in placements(nuisance)}
        signals = {layer: estimate_signal(rehearsal, place, seed) for layer, place in places.items()}
        self.signals = from_plain(rehearsal.trainer.strategy.broadcast(as_plain(signals)))

    def made_from(self, nuisance: Nuisance, seed: int) -> Nuisance:
        return map_placements(
            nuisance,
            lambda p: nuisance_for_arm(
                self._arm, p.nuisance, seed, self.given_signal or self.signals.get(p.layer or "")
            ),
        )

    def state_dict(self) -> dict[str, Any]:
        return as_plain(self.signals)

    def load_state_dict(self, state: dict[str, Any] | Tensor | None) -> None:
        """Format 1 held a tensor of directions, or None."""
        self.signals = {"": Subspace(state, 1.0)} if isinstance(state, Tensor) else from_plain(state or {})
