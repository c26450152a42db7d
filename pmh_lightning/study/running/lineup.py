"""Which arms a study runs, with the callback and the searched ranges of each that trains the user's module."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from pmh_lightning.arms.arm import SIZES, Arm, DirectArm, NetworkArm, Setting, callback_arguments
from pmh_lightning.arms.networks import NETWORK_ARMS, arm_of_baseline
from pmh_lightning.callbacks import Baseline, PMHCallback
from pmh_lightning.errors import PMHError, choices_hint
from pmh_lightning.estimate import resized
from pmh_lightning.estimate.resizing import highest_rank
from pmh_lightning.estimate.spectrum import EIGENVALUES_BEYOND_RANK
from pmh_lightning.nuisance import Nuisance, SecondView, Subspace
from pmh_lightning.nuisance.base import innermost
from pmh_lightning.nuisance.controls import ARMS
from pmh_lightning.study.result import ArmRecord
from pmh_lightning.study.running.identity import describe
from pmh_lightning.study.tuning import Tuning, Values


@dataclass(frozen=True)
class Lineup:
    """The arms that a study knows. The try-out adds the data's own, and what it has seen to the ``setting``."""

    setting: Setting
    baselines: Mapping[str, Baseline]
    of_data: Sequence[DirectArm] = ()

    def __post_init__(self) -> None:
        valid = [name for name in PMHCallback.__init__.__kwdefaults__ or () if name != "arm"]
        for name in self.pmh.keys() - valid:
            raise PMHError(f"`pmh`: a study takes no argument {name!r}. {choices_hint(name, valid)}")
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
        self.callback("matched")

    @property
    def nuisance(self) -> Nuisance:
        return self.setting.nuisance

    @property
    def pmh(self) -> Mapping[str, Any]:
        return self.setting.pmh

    @property
    def names(self) -> tuple[Any, Any, Any]:
        """The encoder, layers and inject that all arms share."""
        return self.pmh.get("encoder"), self.pmh.get("layers"), self.pmh.get("inject")

    @cached_property
    def arms(self) -> dict[str, Arm]:
        """A user's baseline keeps its name, even if one of ours has it too."""
        baselines = {name: arm_of_baseline(name, baseline) for name, baseline in self.baselines.items()}
        ours: dict[str, Arm] = {arm.name: arm for arm in (*NETWORK_ARMS, *self.of_data)}
        order = dict.fromkeys([*ARMS, "projection", *baselines, *ours])
        return {name: baselines.get(name) or ours[name] for name in order}

    def for_workers(self) -> "Lineup":
        """Without the samples in memory, which no training needs and which would be sent to each process."""
        return Lineup(replace(self.setting, samples=None), self.baselines)

    def choose(self, given: Sequence[str] | None) -> tuple[list[str], dict[str, str]]:
        """The arms to run, and why any of them is skipped. One that was named and does not apply is an error."""
        defaults = [name for name, arm in self.arms.items() if arm.is_default(self.setting)]
        names = [given] if isinstance(given, str) else list(defaults if given is None else given)
        for name in names:
            if name not in self.arms:
                raise PMHError(
                    f"`arms`: {name!r} is not known for this data. {choices_hint(name, self.arms)} Give other methods "
                    "as `baselines`."
                )
        needs = {name: self._unmet_need(self.arms[name]) for name in self.arms if name in names}
        for name, need in needs.items():
            if need and given is not None:
                raise PMHError(f"`arms`: {name} needs {need}. Leave that arm out.")
        repeats = {name: self.arms[name].repeats(self.setting) for name, need in needs.items() if not need}
        if all(repeats.values()):
            others = [name for name in ARMS if not self.arms[name].repeats(self.setting)]
            raise PMHError(f"`arms`: none is left to train. Choose from {', '.join(others)}.")
        return [name for name, why in repeats.items() if not why], {name: why for name, why in repeats.items() if why}

    def callback(self, name: str, values: Values | None = None) -> PMHCallback | Baseline:
        """``values`` take the place of the given settings."""
        arm = self._network(name)
        own, shared = arm.arguments(self.setting), {"nuisance": self.nuisance, **self.pmh}
        callback = arm.callback(**callback_arguments(own, shared, values or {}, resized, is_pmh=arm.is_pmh))
        return callback if arm.is_pmh else callback._within(*self.names)

    def record(self, name: str) -> ArmRecord:
        arm, callback = self.arms[name], None
        if name in self.baselines:
            callback = {}
        elif isinstance(arm, NetworkArm):
            own, path = describe(arm.arguments(self.setting)), f"pmh_lightning.callbacks.{arm.callback.__name__}"
            callback = {"pmh": own} if arm.is_pmh else {"class_path": path, "init_args": own}
        adapts = arm.adapts(self.setting)
        is_adapted_pmh = adapts and isinstance(arm, NetworkArm) and arm.is_pmh
        return ArmRecord(
            arm.description + ", and adapted to the deployment's unlabelled samples" * is_adapted_pmh,
            arm.is_control,
            arm.is_plain,
            arm.assumes_no_shift,
            arm.is_without_pmh,
            None if arm.gain_a_change is None else list(arm.gain_a_change),
            arm.trusted_because(self.setting),
            callback,
            adapts,
        )

    def ranges(
        self, name: str, tuning: Tuning, width: int | None, estimate: Nuisance | None
    ) -> dict[str, tuple[float, float]]:
        """Those that can change the arm's training.

        ``width`` is how many numbers a sample has where δ is added, and ``estimate`` is the preflight's nuisance.
        """
        arm, callback = self._network(name), self.callback(name)
        ranges = {key: ends for key, ends in tuning.ranges.items() if arm.searched is None or key in arm.searched}
        nuisance = arm.arguments(self.setting).get("nuisance") or self.nuisance
        if isinstance(nuisance, SecondView):  # a real second view has no size to change
            ranges = {key: ends for key, ends in ranges.items() if key not in SIZES}
        if "weight" in ranges and not arm.is_pmh:  # a baseline's weight has units of its own
            (low, high), own = ranges.pop("weight"), vars(callback).get("weight")
            if own:
                ranges["weight"] = own * low, own * high
        if "rank" in ranges:
            low, high = ranges.pop("rank")
            high = min(high, highest_rank(nuisance) or 0, high if width is None else width - 1)
            if estimate is not None and nuisance is self.nuisance:
                high = min([high, *_directions_found(nuisance, estimate)])
            if high > 1:
                ranges["rank"] = min(low, high), high
        return ranges

    def _network(self, name: str) -> NetworkArm:
        arm = self.arms[name]
        assert isinstance(arm, NetworkArm)
        return arm

    def _unmet_need(self, arm: Arm) -> str | None:
        if isinstance(arm, DirectArm) and self.setting.samples is None:
            return "a module that is scored on the data's own samples, by accuracy or RMSE"
        return None if arm.applies(self.setting) else arm.needs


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
