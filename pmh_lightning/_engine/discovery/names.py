"""The user's ``encoder``, ``layers`` and ``inject``, checked against a model before anything runs."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn
from torchmetrics import Metric

from pmh_lightning._compat import unwrapped_name
from pmh_lightning._engine.plan import Encoder
from pmh_lightning.errors import PMHError, choices_hint

#: The encoder, layers and inject, as the user named them.
Names = tuple[str | None, str | Sequence[str] | None, str | None]

INPUT_PREFIX = "input:"
EMBEDDINGS = nn.Embedding | nn.EmbeddingBag


class Selection:
    """What the user named. Whatever they left open is found from the first batch."""

    def __init__(self, model: nn.Module, names: Names, places: list[str | None], within: str | None = None) -> None:
        encoder, layers, inject = names
        self.model = model
        self.modules = _named_modules(model)
        self.layers = None if layers is None else self._matching([layers] if isinstance(layers, str) else layers)
        self.inject = inject if inject is not None or None in places else places[0]
        #: The sites that edits name, which are used beside ``inject``.
        self.places = [name for name in places if name is not None]
        required = list(self.layers or [])
        for name in dict.fromkeys([self.inject, *self.places]):
            if name is None or name.startswith(INPUT_PREFIX):
                continue
            if name not in self.modules:
                argument = "ByLayer" if name in self.places else "inject"
                raise PMHError(
                    f"`{argument}`: no submodule is named {name!r}. {self._hint(name)} To choose among the encoder's "
                    f"inputs, write '{INPUT_PREFIX}NAME'."
                )
            required.append(name)
        self.encoder_is_named = encoder is not None
        self.candidates = self._holding(required) if encoder is None else [self._named_encoder(encoder, required)]
        if encoder is None and within is not None and (inner := self.modules.get(within)) is not None:
            self.candidates = [c for c in self.candidates if c.module is inner or inner not in c.module.modules()]

    def name_of(self, module: nn.Module) -> str:
        return next(name for name, candidate in self.modules.items() if candidate is module)

    def _matching(self, patterns: Sequence[str]) -> list[str]:
        if not patterns:
            raise PMHError("`layers`: the list is empty. Name a submodule, or leave it out to have one chosen.")
        found: dict[str, None] = {}
        for pattern in patterns:
            names = [name for name in self.modules if _matches(name, pattern)]
            if not names:
                raise PMHError(f"`layers`: no submodule matches {pattern!r}. {self._hint(pattern)}")
            found.update(dict.fromkeys(names))
        return list(found)

    def _named_encoder(self, name: str, required: list[str]) -> Encoder:
        owner, _, method = name.rpartition(".")
        if name in self.modules:
            encoder = Encoder(name, self.modules[name])
        elif owner in self.modules and callable(getattr(self.modules[owner], method, None)):
            encoder = Encoder(owner, self.modules[owner], method)
        else:
            raise PMHError(f"`encoder`: no submodule or method is named {name!r}. {self._hint(name)}")
        if outside := self._outside(encoder.module, required):
            raise PMHError(
                f"{outside[0]!r} is not inside the encoder, {encoder}, which is all that is run a second time. Pass a "
                "submodule that holds it as `encoder`, or leave `encoder` out."
            )
        return encoder

    def _holding(self, required: list[str]) -> list[Encoder]:
        in_metrics = {
            part for module in self.model.modules() if isinstance(module, Metric) for part in module.modules()
        }
        return [
            Encoder(name, module)
            for module, name in {module: name for name, module in reversed(self.modules.items())}.items()
            if module not in in_metrics
            and not isinstance(module, EMBEDDINGS)  # δ is added to its output, which the next module takes
            and next(module.parameters(), None) is not None
            and not self._outside(module, required)
        ]

    def _outside(self, module: nn.Module, names: list[str]) -> list[str]:
        inside = set(module.modules()) if names else set()
        return [name for name in names if self.modules[name] not in inside]

    def _hint(self, given: str) -> str:
        return choices_hint(given, filter(None, self.modules))


def _named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Under the names that they have without ``torch.compile`` and FSDP. A wrapper takes the name of what it wraps."""
    modules: dict[str, nn.Module] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        modules.setdefault(unwrapped_name(name), module)
    return modules


def _matches(name: str, pattern: str) -> bool:
    """As in a path, ``*`` stays within one part of the name."""
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted)) and bool(name) == bool(pattern)
