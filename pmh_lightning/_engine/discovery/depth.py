"""Chooses a few layers that follow each other through an encoder, to show how a shift grows with depth."""

from collections import Counter

from torch import nn

from pmh_lightning._compat import uncompiled_name
from pmh_lightning._engine.plan import Plan, Tap, Visit

_MOST_STAGES = 7
#: A submodule that holds more than this share of the parameters is the network itself, and not one of its stages.
#: A ResNet's last stage holds three quarters.
_LARGEST_SHARE = 0.78


def layers_before_features(plan: Plan, visits: list[Visit]) -> list[Tap]:
    """Choose layers between the place of δ and the first features, in the order in which they run."""
    names = {module: uncompiled_name(name) for name, module in plan.model.named_modules()}
    calls = Counter(visit.module for visit in visits)
    ends = {visit.module: visit.end for visit in reversed(visits)}
    injected = max(0 if site.module is None else ends[site.module] for site in plan.sites.values())
    features = plan.taps[0]
    last = next(visit for visit in reversed(visits) if visit.module is features.module)
    read = last.start if features.reads_input else last.end
    stages = [
        Tap(names[visit.module], visit.module)
        for visit in _opened(visits[0], visits, _size(plan.encoder.module))
        if injected < visit.end < read and calls[visit.module] == 1 and visit.gives_features
        if any(parameter.ndim > 1 for parameter in visit.module.parameters())
    ]
    if len(stages) <= _MOST_STAGES:
        return stages
    return [stages[round(index * (len(stages) - 1) / (_MOST_STAGES - 1))] for index in range(_MOST_STAGES)]


def _opened(visit: Visit, visits: list[Visit], total: int) -> list[Visit]:
    children: list[Visit] = []
    for other in visits:
        if visit.start < other.start < visit.end and (not children or other.start > children[-1].end):
            children.append(other)
    if not children or _size(visit.module) <= _LARGEST_SHARE * total:
        return [visit]
    return [stage for child in children for stage in _opened(child, visits, total)]


def _size(module: nn.Module) -> int:
    """Embedding tables are left out: they can outweigh all the layers."""
    return sum(
        p.numel() for part in module.modules() if not isinstance(part, nn.Embedding) for p in part.parameters(False)
    )
