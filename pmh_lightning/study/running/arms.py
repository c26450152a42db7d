"""Which arms a study trains, and the callback of each."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pmh_lightning.callbacks import Baseline, PMHCallback, Projection
from pmh_lightning.callbacks.baselines.projection import can_be_projected_out
from pmh_lightning.errors import PMHError, choices_hint
from pmh_lightning.estimate import Estimated, resized
from pmh_lightning.estimate.resizing import highest_rank
from pmh_lightning.estimate.spectrum import EIGENVALUES_BEYOND_RANK
from pmh_lightning.nuisance import Isotropic, Nuisance, SecondView, Subspace
from pmh_lightning.nuisance.base import innermost
from pmh_lightning.nuisance.controls import ARMS
from pmh_lightning.study.running.rivals import RIVALS
from pmh_lightning.study.tables.arms import TABLE_ARMS
from pmh_lightning.study.tuning import Tuning, Values

PROJECTION = "projection"
AUGMENT_FULL = "augment_full"
#: The searched settings that are the nuisance's and not the callback's.
SIZES = ("sigma", "rank")


@dataclass(frozen=True)
class Arms:
    nuisance: Nuisance
    pmh: Mapping[str, Any]
    baselines: Mapping[str, Baseline]
    #: Those of ``RIVALS`` that apply, which the try-out finds.
    rivals: Mapping[str, Baseline] = field(default_factory=dict)

    def __post_init__(self) -> None:
        valid = [name for name in PMHCallback.__init__.__kwdefaults__ or () if name != "arm"]
        if unknown := [name for name in self.pmh if name not in valid]:
            raise PMHError(f"`pmh`: a study takes no argument {unknown[0]!r}. {choices_hint(unknown[0], valid)}")
        self.callback("matched")
        if not isinstance(self.baselines, Mapping):
            raise PMHError("`baselines`: give each a name, as in `baselines={'vat': VAT(radius=1.0)}`.")
        for name, baseline in self.baselines.items():
            if name in ARMS or not re.fullmatch(r"[a-z][a-z0-9_]*", str(name)):
                raise PMHError(
                    f"`baselines`: {name!r} cannot name an arm. Use lower-case letters, digits and underscores, and "
                    f"none of {', '.join(ARMS)}."
                )
            if not isinstance(baseline, Baseline):
                raise PMHError(f"`baselines`: {name!r} is {baseline!r}. Give a baseline callback, such as `VAT(1.0)`.")

    @property
    def names(self) -> tuple[Any, Any, Any]:
        """The encoder, layers and inject that all arms share."""
        return self.pmh.get("encoder"), self.pmh.get("layers"), self.pmh.get("inject")

    def callback(self, arm: str, values: Values | None = None) -> PMHCallback | Baseline:
        """``values`` take the place of the given settings."""
        settings = dict(values or {})
        sizes: dict[str, Any] = {name: settings.pop(name) for name in SIZES if name in settings}
        if self._is_full_augmentation(arm):
            arm, settings = "augment", settings | {"fraction": 1.0}
        if arm in ARMS:
            nuisance = resized(self.nuisance, **sizes) if sizes else self.nuisance
            return PMHCallback(nuisance, arm=arm, **{**self.pmh, **settings})
        baseline = self._baseline(arm)._within(*self.names)
        if isinstance(baseline, Projection) and sizes:
            return Projection(resized(baseline.nuisance, **sizes))._within(*baseline._names)
        for name, value in settings.items():
            setattr(baseline, name, value)
        return baseline

    def ranges(
        self, arm: str, tuning: Tuning, width: int | None, estimate: Nuisance | None
    ) -> dict[str, tuple[float, float]]:
        """Those that can change the arm's training.

        ``width`` is how many numbers a sample has where δ is added, and ``estimate`` is the preflight's nuisance.
        """
        ranges, nuisance = tuning.ranges, self.nuisance
        if arm in ARMS:
            names = {"erm": [], "augment": ["fraction", *SIZES]}.get(arm, list(ranges))
        elif self._is_full_augmentation(arm):
            names = list(SIZES)
        elif isinstance(baseline := self._baseline(arm), Projection):
            names, nuisance = ["rank"], baseline.nuisance
        else:
            own = getattr(baseline, "weight", 0)
            return {"weight": (own * tuning.weight[0], own * tuning.weight[1])} if own and tuning.weight else {}
        if isinstance(nuisance, SecondView):  # a real second view has no size to change
            names = [name for name in names if name not in SIZES]
        if "rank" in ranges:
            low, high = ranges.pop("rank")
            high = min(high, highest_rank(nuisance) or 0, high if width is None else width - 1)
            if estimate is not None and nuisance is self.nuisance:
                high = min([high, *_directions_found(nuisance, estimate)])
            if high > 1:
                ranges["rank"] = min(low, high), high
        return {name: ends for name, ends in ranges.items() if name in names}

    def needs_no_trainer(self, arm: str) -> bool:
        """A user's baseline keeps its name, even if a rival has it too."""
        return arm in TABLE_ARMS and arm not in self.baselines

    def _is_full_augmentation(self, arm: str) -> bool:
        return arm == AUGMENT_FULL and arm not in self.baselines

    def _baseline(self, arm: str) -> Baseline:
        return {**self.rivals, **self.baselines}.get(arm) or Projection(self.nuisance)

    def choose(self, given: Sequence[str] | None, with_rivals: bool = True) -> tuple[list[str], dict[str, str]]:
        """The arms to train, and why any that was asked for is skipped. The data has yet to show which rivals apply."""
        rivals = [AUGMENT_FULL, *RIVALS, *TABLE_ARMS]
        known = list(dict.fromkeys([*ARMS, PROJECTION, *self.baselines, *rivals]))
        if given is None:
            left_out = [PROJECTION] * (not self._leaves_directions()) + rivals * (not with_rivals)
            given = [arm for arm in known if arm in self.baselines or arm not in left_out]
        names = [given] if isinstance(given, str) else list(given)
        for name in names:
            if name not in known:
                raise PMHError(
                    f"`arms`: {name!r} is not known. {choices_hint(name, known)} Give other methods as `baselines`."
                )
        repeats = ("isotropic", "wrong") if self._is_isotropic() else ()
        skipped = {a: "the nuisance is isotropic, so it would be the same as matched" for a in repeats if a in names}
        if self.pmh.get("fraction") == 1 and {"augment", AUGMENT_FULL} <= set(names) - set(self.baselines):
            skipped[AUGMENT_FULL] = "augment perturbs every sample already"
        if not (arms := [arm for arm in known if arm in names and arm not in skipped]):
            raise PMHError(
                f"`arms`: none is left to train. Choose from {', '.join(a for a in ARMS if a not in repeats)}."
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


def _directions_found(nuisance: Nuisance, estimate: Nuisance) -> list[int]:
    """For each ``Estimated`` whose spectrum was seen to end, the highest rank to try.

    Its faintest tenth is left out: those directions come and go with the seed.
    """
    given = innermost(nuisance)
    return [
        max(len(part.basis), len(part.evidence.eigenvalues) * 9 // 10)
        for part in innermost(estimate)
        if isinstance(part, Subspace)
        and not any(part is other for other in given)
        and part.evidence is not None
        and len(part.evidence.eigenvalues) < len(part.basis) + EIGENVALUES_BEYOND_RANK
    ]
