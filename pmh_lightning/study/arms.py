"""Which arms a study trains, and the callback of each."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pmh_lightning.callbacks import Baseline, PMHCallback, Projection
from pmh_lightning.callbacks.baselines.projection import can_be_projected_out
from pmh_lightning.errors import PMHError, choices_hint
from pmh_lightning.estimate import Estimated
from pmh_lightning.nuisance import Isotropic, Nuisance, Subspace
from pmh_lightning.nuisance.controls import ARMS, innermost

PROJECTION = "projection"


@dataclass(frozen=True)
class Arms:
    nuisance: Nuisance
    pmh: Mapping[str, Any]
    baselines: Mapping[str, Baseline]

    def __post_init__(self) -> None:
        valid = [name for name in PMHCallback.__init__.__kwdefaults__ or () if name != "arm"]
        if unknown := [name for name in self.pmh if name not in valid]:
            raise PMHError(f"pmh: a study takes no argument {unknown[0]!r}. {choices_hint(unknown[0], valid)}")
        self.callback("matched")
        if not isinstance(self.baselines, Mapping):
            raise PMHError("baselines: give each a name, as in baselines={'vat': VAT(radius=1.0)}.")
        for name, baseline in self.baselines.items():
            if name in ARMS or not re.fullmatch(r"[a-z][a-z0-9_]*", str(name)):
                raise PMHError(
                    f"baselines: {name!r} cannot name an arm. Use lower-case letters, digits and underscores, and none "
                    f"of {', '.join(ARMS)}."
                )
            if not isinstance(baseline, Baseline):
                raise PMHError(f"baselines: {name!r} is {baseline!r}. Give a baseline callback, such as VAT(1.0).")

    @property
    def names(self) -> tuple[Any, Any, Any]:
        """The encoder, layers and inject that all arms share."""
        return self.pmh.get("encoder"), self.pmh.get("layers"), self.pmh.get("inject")

    def callback(self, arm: str) -> PMHCallback | Baseline:
        if arm in ARMS:
            return PMHCallback(self.nuisance, arm=arm, **self.pmh)
        return (self.baselines[arm] if arm in self.baselines else Projection(self.nuisance))._within(*self.names)

    def choose(self, given: Sequence[str] | None) -> tuple[list[str], dict[str, str]]:
        """The arms to train, and why any that was asked for is skipped."""
        known = list(dict.fromkeys([*ARMS, PROJECTION, *self.baselines]))
        if given is None:
            given = [arm for arm in known if arm != PROJECTION or arm in self.baselines or self._leaves_directions()]
        names = [given] if isinstance(given, str) else list(given)
        for name in names:
            if name not in known:
                raise PMHError(
                    f"arms: {name!r} is not known. {choices_hint(name, known)} Other methods are named under baselines."
                )
        repeats = ("isotropic", "wrong") if self._is_isotropic() else ()
        skipped = {a: "the nuisance is isotropic, so it would be the same as matched" for a in repeats if a in names}
        if not (arms := [arm for arm in known if arm in names and arm not in skipped]):
            raise PMHError(
                f"arms: none is left to train. Choose from {', '.join(a for a in ARMS if a not in repeats)}."
            )
        return arms, skipped

    def _is_isotropic(self) -> bool:
        return all(
            part.method == "noise" if isinstance(part, Estimated) else isinstance(part, Isotropic)
            for part in innermost(self.nuisance)
        )

    def _leaves_directions(self) -> bool:
        """Whether anything would be left of the input with the nuisance projected out."""
        subspaces = [part.basis for part in innermost(self.nuisance) if isinstance(part, Subspace)]
        return can_be_projected_out(self.nuisance) and all(len(basis) < basis[0].numel() for basis in subspaces)
