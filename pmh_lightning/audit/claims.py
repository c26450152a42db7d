"""The published claims, as the tasks' package lists them."""

from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import yaml


@dataclass(frozen=True)
class Claim:
    """A figure for one ``arm``, by source, or an ordering of the arms ``falling``."""

    measure: str
    metric: str
    arm: str | None = None
    published: dict[str, float] = field(default_factory=dict)
    tolerance: float = 0.0
    falling: list[str] = field(default_factory=list)
    source: str | None = None
    differs: str | None = None

    @property
    def arms(self) -> list[str]:
        return self.falling if self.arm is None else [self.arm]

    @property
    def as_published(self) -> str:
        if self.arm is None:
            return f"{' > '.join(self.falling)} ({self.source})"
        return f"{self.arm}: " + ", ".join(f"{value:g} ({source})" for source, value in self.published.items())


@dataclass(frozen=True)
class PublishedTask:
    data: str
    train_rows: int
    claims: list[Claim]
    baselines: dict[str, Any] = field(default_factory=dict)
    #: Whether ``--recipe authors`` has their method, by which alone their claims are then judged.
    has_recipe: bool = True
    folds: int | None = None


@dataclass(frozen=True)
class Published:
    sources: dict[str, str]
    tasks: dict[str, PublishedTask]


def published() -> Published:
    content = yaml.safe_load(resources.files("pmh_tasks").joinpath("published.yaml").read_bytes())
    tasks = {
        name: PublishedTask(**task | {"claims": [Claim(**claim) for claim in task["claims"]]})
        for name, task in content["tasks"].items()
    }
    return Published(content["sources"], tasks)
