"""For commands that make a new model and new data for each run."""

from functools import cache, partial
from typing import Any

from pmh_lightning.cli.base import TaskCLI
from pmh_lightning.cli.task_options import require_task
from pmh_lightning.errors import PMHError


class FactoryCLI(TaskCLI):
    sets_seed = False  # each run sets its own

    def __init__(self, arguments: list[str]) -> None:
        require_task(arguments)
        super().__init__(arguments, run=False, load_from_checkpoint_support=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """A run in another process parses the config as it was here, whatever has become of its file since."""
        return _parsed, (type(self), self.parser.dump(self.config, skip_none=False))

    def instantiate_classes(self) -> None:
        """Each run makes its own."""

    def _task(self) -> dict[str, Any]:
        if self.config.pmh is None:
            raise PMHError(f"`pmh`: `{self._prog}` needs a `pmh` section in its config, with at least a `nuisance`.")
        callback = self._make("pmh")
        pmh = {
            name: value
            for name, value in self.config.pmh.init_args.items()
            if name.partition(".")[0] not in ("nuisance", "arm", "signal", "distance")
        }
        made = {"signal": callback.signal, "distance": callback.distance}
        pmh |= {name: value for name, value in made.items() if value is not None}
        defaults = self.parser.get_defaults().trainer
        return {
            "module": partial(self._make, "model"),
            "data": self._data,
            "nuisance": callback.nuisance,
            "pmh": pmh,
            "start_from": self.config.start_from,
            "trainer": {
                name: value for name, value in vars(self._make("trainer")).items() if value != defaults.get(name)
            },
        }

    def _data(self, fold: int | None = None) -> Any:
        if fold is not None and "fold" not in self.config.data.get("init_args", {}):
            raise PMHError(f"`study.folds`: {self.config.data.class_path} takes no `fold`. Leave `study.folds` out.")
        return self._make("data", **{} if fold is None else {"fold": fold})

    def _make(self, section: str, **arguments: Any) -> Any:
        config = self.config.clone()
        for name, value in arguments.items():
            config[f"{section}.init_args.{name}"] = value
        for other in (
            "model",
            "data",
            "pmh",
            "monitor",
            "study.shift",
            "study.baselines",
            "trainer.callbacks",
            "trainer.logger",
        ):
            if other.partition(".")[0] != section:
                config[other] = None
        return self.parser.instantiate_classes(config).get(section)


@cache
def _parsed(kind: type[FactoryCLI], config: str) -> FactoryCLI:
    return kind(["--config", config])
