from collections.abc import Callable
from typing import Any

from torch import Tensor

from pmh_lightning._engine import DryRun
from pmh_lightning._probing.site_samples import estimate_signal
from pmh_lightning._probing.views import estimation_of
from pmh_lightning.errors import PMHError
from pmh_lightning.nuisance import Nuisance, PerPosition, Subspace
from pmh_lightning.nuisance.base import Placement
from pmh_lightning.nuisance.controls import Arm, Signal, nuisance_for_arm
from pmh_lightning.nuisance.files import as_plain, from_plain
from pmh_lightning.nuisance.placed import map_placements, placements


class ArmNuisance:
    """What an arm perturbs with: the user's nuisance with its estimates made, turned as a control arm turns it."""

    def __init__(self, arm: Arm, nuisance: Nuisance, signal: Tensor | Signal | None) -> None:
        if isinstance(signal, Nuisance):
            if not isinstance(signal.nuisance if isinstance(signal, PerPosition) else signal, Subspace):
                raise PMHError(f"`signal`: got {signal!r}. Give a tensor of directions, or a Subspace.")
        elif signal is not None:
            signal = Subspace(signal, 1.0)
        self._arm, self._nuisance, self._given_signal = arm, nuisance, signal
        self._signals: dict[str, Signal] = {}
        self._was_warming_up = False
        self.estimation = estimation_of(nuisance)
        #: It is None until ``prepare`` has been called.
        self.current: Nuisance | None = None

    def prepare(self, make_dry_run: Callable[[], DryRun], epoch: int, seed: int, *, is_warming_up: bool) -> None:
        """Estimates are made before the first step, so that mistakes show early, and again when a warm-up ends."""
        estimation = self.estimation
        warm_up_ends = self._was_warming_up and not is_warming_up and bool(estimation.wanted)
        self._was_warming_up = is_warming_up
        lacks_signal = self._arm == "signal" and self._given_signal is None and not self._signals
        if estimation.is_due(epoch) or warm_up_ends or lacks_signal:
            dry_run = make_dry_run()
            warns = self._arm == "matched" and not is_warming_up and (warm_up_ends or self.current is None)
            estimation.update(dry_run, seed, model_has_changed=warm_up_ends, warns=warns)
            if lacks_signal or (self._signals and dry_run.discover().has_hidden_site):
                self._find_signal(dry_run, seed)
            self.current = None
        if self.current is None:
            self.current = map_placements(estimation.result or self._nuisance, lambda place: self._turned(place, seed))

    def state_dict(self) -> dict[str, Any]:
        return {"signal": as_plain(self._signals), "estimates": self.estimation.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._signals = from_plain(state["signal"])
        self.estimation.load_state_dict(state["estimates"])

    def _turned(self, place: Placement, seed: int) -> Nuisance:
        signal = self._given_signal or self._signals.get(place.layer or "")
        return nuisance_for_arm(self._arm, place.nuisance, seed, signal)

    def _find_signal(self, dry_run: DryRun, seed: int) -> None:
        places = {place.layer or "": place for place in placements(self.estimation.result or self._nuisance)}
        signals = {layer: estimate_signal(dry_run, place, seed) for layer, place in places.items()}
        self._signals = from_plain(dry_run.loop.broadcast(as_plain(signals)))
