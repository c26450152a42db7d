"""The preflight: whether matched PMH will beat plain training with a nuisance, judged before any training.

The limits were set on the development half of the benchmark of real shifts. There no single measure foretold a failure,
so one that is past its limit only casts doubt, and it takes two of them to say stop.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from pmh_lightning._batches.pooling import pooled
from pmh_lightning._batches.reading import Rows
from pmh_lightning.errors import PMHError
from pmh_lightning.estimate import label_probes
from pmh_lightning.estimate.estimated import Estimated
from pmh_lightning.estimate.outlook import Check, Outlook, Spectrum, Status
from pmh_lightning.estimate.rows import FeatureFunction
from pmh_lightning.estimate.signal import labelled_sample, signal_of
from pmh_lightning.nuisance import Nuisance, PerPosition, Subspace
from pmh_lightning.nuisance.base import innermost, require_nuisance
from pmh_lightning.nuisance.controls import is_isotropic
from pmh_lightning.nuisance.factor import factor, orthonormal
from pmh_lightning.nuisance.placed import placements
from pmh_lightning.randomness import generator_for

SMALLEST_EIGENGAP = 1.2

_FEWEST_SAMPLES = 16
_SAMPLES_A_DIRECTION = 4
#: The weakest directions between class means are sampling noise, so the signal is those that hold this much.
_SIGNAL_ENERGY = 0.95

Labelled = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class _Rule:
    """A value is bad on the far side of ``caution`` or ``stop``, which is below them if ``higher_is_better``."""

    name: str
    higher_is_better: bool
    caution: float
    stop: float | None
    meaning: str
    advice: str

    def judge(self, value: float | None, why_not: str) -> Check:
        if value is None:
            return Check(self.name, None, "not measured", why_not)
        limits: dict[Status, float | None] = {"stop": self.stop, "caution": self.caution}
        for status, limit in limits.items():
            if limit is not None and (value < limit if self.higher_is_better else value > limit):
                return Check(self.name, value, status, self.advice.format(value=value, limit=limit))
        return Check(self.name, value, "pass", self.meaning)

    def doubts(self, value: float | None) -> bool:
        return self.judge(value, "").status in ("caution", "stop")


_SAMPLES = _Rule(
    "samples", True, _FEWEST_SAMPLES, None,
    "Independent samples behind the estimate.",
    "The estimate rests on too few samples ({value}) for its rank. Give {limit:.0f} or more.",
)  # fmt: skip
_EIGENGAP = _Rule(
    "eigengap", True, SMALLEST_EIGENGAP, None,
    "The last eigenvalue that was kept, over the first one that was dropped.",
    "The eigengap is {value:.2f}, below {limit}, so the last directions kept are like the first ones dropped. "
    "If the whole spectrum is flat, use isotropic noise.",
)  # fmt: skip
_STABILITY = _Rule(
    "stability", True, 0.8, None,
    "How well two halves of the samples agree on the subspace.",
    "Two halves of the samples give different subspaces (they agree to {value:.0%}). Give more samples, or a lower "
"`rank`.",
)  # fmt: skip
_COVERAGE = _Rule(
    "coverage", True, 0.65, None,
    "The share of the shift in held-out samples that lies in the subspace.",
    "The subspace covers {value:.0%} of the shift in held-out samples, and no `weight` removes the drift that the "
"rest causes.",
)  # fmt: skip
_RELABELLED = _Rule(
    "relabelled pairs", False, 0, 0.05,
    "The share of pairs whose two labels differ.",
    "The two labels differ in {value:.0%} of the pairs: the shift changes labels, or the samples are out of order.",
)  # fmt: skip
_OVERLAP = _Rule(
    "signal overlap", False, 0.5, None,
    "How far the nuisance lies along the directions that carry the label.",
    "The nuisance lies along the directions that carry the label (overlap {value:.0%}), so the penalty would work "
    "against the task.",
)  # fmt: skip
_INFORMATION = _Rule(
    "label information lost", False, 0.25, None,
    "The share of a linear model's skill that the nuisance destroys. Skill is its lead over a constant guess.",
    "A linear model loses {value:.0%} of its skill under the nuisance, even when fitted to it. Check that a shifted "
"sample still has its label.",
)  # fmt: skip
_AT_STAKE = _Rule(
    "skill at stake", True, 0.25, None,
    "The share of a linear model's skill that the nuisance takes, and that training under it wins back.",
    "Training under the nuisance wins back only {value:.0%} of a linear model's skill, so there may be little to gain.",
)  # fmt: skip
_CONFLICT = _Rule(
    "label conflict", False, 0.25, 0.5,
    "The share of skill that is lost when one linear model serves both domains.",
    "One linear model for both domains loses {value:.0%} of the skill that separate ones have, so the same input "
"seems to have different labels in them. PMH assumes that the shift keeps the label.",
)  # fmt: skip

#: The first of a pair says stop if the values of both are past these limits.
_STOPS = (
    (replace(_COVERAGE, caution=0.25), replace(_AT_STAKE, caution=0.1)),
    (replace(_STABILITY, caution=0.05), replace(_COVERAGE, caution=0.5)),
    (replace(_OVERLAP, caution=0.7), _INFORMATION),
)
_MAY_BE_NOISE = ((_SAMPLES,), (replace(_STABILITY, caution=0.5), _COVERAGE))
_GIVEN = "The nuisance is given, not estimated, so nothing here shows that it matches the real shift."
_LESS_OVERLAP = {True: "Estimate it from pairs or by class.", False: "Narrow it to changes that keep the label."}


def preflight(
    nuisance: Nuisance, data: Rows = None, *, shifted: Rows = None, features: FeatureFunction | None = None
) -> Outlook:
    """Check whether PMH is likely to help with a nuisance, before a training run is spent on it.

    Args:
        nuisance: The nuisance to check. An estimate also carries its eigenvalues and how it held up under resampling,
            which allow more checks.
        data: Labelled training samples, as a pair ``(x, y)`` of tensors, or a Dataset or DataLoader that gives both.
            They show how far the nuisance overlaps the directions that carry the label, and what it does to a linear
            model.
        shifted: Labelled samples of the deployment. They show whether an input has the same label in both domains.
        features: The function of the inputs that the nuisance was estimated from, if there was one.

    Returns:
        The checks and their joint ``status``, which is ``"pass"`` for go, ``"stop"``, or ``"caution"`` if they cannot
        tell.

    Raises:
        PMHError: If the nuisance is yet to be estimated, or if the samples do not fit it.

    Example:
        >>> import torch
        >>> from pmh_lightning.estimate import from_pairs
        >>> preflight(from_pairs(torch.zeros(1, 3), torch.ones(1, 3))).headline
        'These checks cannot tell whether matched PMH will help.'
    """
    require_nuisance("nuisance", nuisance)
    if any(isinstance(part, Estimated) for part in innermost(nuisance)):
        raise PMHError(
            "`nuisance`: Estimated is not yet an estimate. Run `pmh preflight` on its config, or run a study."
        )
    if shifted is not None and data is None:
        raise PMHError(
            "`data` is missing, but the `shifted` samples are compared with the training samples. Pass those as `data`."
        )
    parts = placements(nuisance)
    if data is not None and len({part.layer for part in parts}) > 1:
        raise PMHError(
            "`data`: it cannot serve several layers. Check each layer's nuisance with that layer's features."
        )
    clean, deployed = (
        None if rows is None else labelled_sample(name, rows, features)
        for name, rows in (("data", data), ("shifted", shifted))
    )
    return joined([(part.layer, outlook_of(part.nuisance, clean, deployed)) for part in parts])


def outlook_of(
    nuisance: Nuisance, clean: Labelled | None, shifted: Labelled | None, why_not: str = "It needs labelled samples."
) -> Outlook:
    """For a nuisance of one tensor. δ is drawn on the device that ``clean`` is on."""
    estimates = [(part, part.evidence) for part in innermost(nuisance) if isinstance(part, Subspace) and part.evidence]
    overlap = replace(_OVERLAP, advice=f"{_OVERLAP.advice} {_LESS_OVERLAP[bool(estimates)]}")
    of_labels = _against_labels(nuisance, clean, shifted, why_not, overlap)
    checks, spectra = [], []
    for index, (subspace, evidence) in enumerate(estimates):
        rank, part = len(subspace.basis), f"part {index + 1}, " if len(estimates) > 1 else ""
        needed = max(_FEWEST_SAMPLES, _SAMPLES_A_DIRECTION * rank)
        values = {replace(_SAMPLES, caution=needed): evidence.samples, _EIGENGAP: subspace.eigengap}
        values |= {_STABILITY: evidence.stability, _COVERAGE: evidence.coverage}
        if evidence.relabelled is not None:
            values[_RELABELLED] = evidence.relabelled
        own = [rule.judge(value, "Too few samples.") for rule, value in values.items()]
        if evidence.samples >= _FEWEST_SAMPLES:  # halves of fewer say little of the whole
            own = _with_stops(own, of_labels)
        checks += [replace(check, name=part + check.name) for check in own]
        spectra.append(Spectrum(part, evidence.eigenvalues, rank))
    checks += [_EIGENGAP.judge(None, _GIVEN)] * (not estimates) + _with_stops(of_labels, [])
    if Outlook(checks, spectra).status == "pass":  # go needs an estimate of the real shift, and something to win back
        needs = (_EIGENGAP.name, _AT_STAKE.name)
        checks = [replace(c, status="caution") if c.value is None and c.name in needs else c for c in checks]
    return Outlook(checks, spectra)


def warning_about(estimate: Nuisance) -> str | None:
    """What to tell a user who trains against the estimate without having asked for a preflight."""
    outlook = outlook_of(estimate, None, None)
    values = {check.name: check.value for check in outlook.checks}
    may_be_noise = any(all(rule.doubts(values.get(rule.name)) for rule in rules) for rules in _MAY_BE_NOISE)
    return f"Preflight: {outlook.recommendation}" if may_be_noise or outlook.status == "stop" else None


def joined(by_layer: list[tuple[str | None, Outlook]]) -> Outlook:
    names = [f"{layer or f'place {i + 1}'}, " if len(by_layer) > 1 else "" for i, (layer, _) in enumerate(by_layer)]
    named = list(zip(names, (outlook for _, outlook in by_layer), strict=True))
    return Outlook(
        [replace(check, name=name + check.name) for name, outlook in named for check in outlook.checks],
        [replace(spectrum, name=name + spectrum.name) for name, outlook in named for spectrum in outlook.spectra],
    )


def _with_stops(checks: list[Check], others: list[Check]) -> list[Check]:
    values = {check.name: check.value for check in (*checks, *others)}
    stopped = {rules[0].name for rules in _STOPS if all(rule.doubts(values.get(rule.name)) for rule in rules)}
    return [replace(check, status="stop") if check.name in stopped else check for check in checks]


def _against_labels(
    nuisance: Nuisance, clean: Labelled | None, shifted: Labelled | None, why_not: str, overlap: _Rule
) -> list[Check]:
    if clean is None:
        return [rule.judge(None, why_not) for rule in (_OVERLAP, _INFORMATION, _AT_STAKE)]
    delta = nuisance.sample(clean[0], generator_for(clean[0].device, "preflight")).cpu()
    x, y = clean[0].cpu(), clean[1]
    if isinstance(nuisance, PerPosition):
        x, delta, nuisance = pooled(x, nuisance.dim), pooled(delta, nuisance.dim), nuisance.nuisance
    no_skill = "A linear model cannot predict these labels."
    lost, at_stake = label_probes.skill_under_shift(x, delta, y)
    checks = [
        overlap.judge(_overlap(nuisance, x, delta, y), "The nuisance or the labels prefer no direction."),
        _INFORMATION.judge(lost, no_skill),
        _AT_STAKE.judge(at_stake, no_skill),
    ]
    if shifted is not None:
        if shifted[0].shape[1:] != clean[0].shape[1:]:
            raise PMHError(
                f"`shifted`: its samples have shape {tuple(shifted[0].shape[1:])}. Give them the shape of those in "
                "`data`."
            )
        checks.append(_CONFLICT.judge(label_probes.skill_lost_to_one_rule(clean, shifted), no_skill))
    return checks


def _overlap(nuisance: Nuisance, x: Tensor, delta: Tensor, y: Tensor) -> float | None:
    """The larger of two shares, each above chance: of δ's energy in the signal, and of the signal's in δ's range."""
    signal = signal_of(x, y)
    if signal is None or is_isotropic(nuisance) or not delta.any():
        return None
    energies = signal.sigma.double().square() / signal.sigma.double().square().sum()
    strongest = signal.basis[energies.cumsum(dim=0) - energies < _SIGNAL_ENERGY].flatten(1)
    directions = factor(nuisance, x)
    shares = [_share_above_chance(delta if directions is None else directions, strongest)]
    if directions is not None:
        shares.append(_share_above_chance(signal.basis.flatten(1) * signal.sigma[:, None], orthonormal(directions)))
    return max((share for share in shares if share is not None), default=None)


def _share_above_chance(rows: Tensor, basis: Tensor) -> float | None:
    rows, basis = rows.flatten(1).double(), basis.flatten(1).double()
    share, chance = float((rows @ basis.T).square().sum() / rows.square().sum()), len(basis) / basis.shape[1]
    return max((share - chance) / (1 - chance), 0.0) if chance < 1 else None
