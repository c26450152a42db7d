"""For commands that make a new model and new data for each run."""

from functools import cache, partial
from typing import Any

from pmh_lightning.cli.base import TaskCLI
from pmh_lightning.errors import PMHError


class FactoryCLI(TaskCLI):
    sets_seed = False  # each run sets its own

    def __init__(self, arguments: list[str]) -> None:
        super().__init__(arguments, run=False, load_from_checkpoint_support=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """A run in another process parses the config as it was here, whatever has become of its file since."""
        return _parsed, (type(self), self.parser.dump(self.config, skip_none=False))

    def instantiate_classes(self) -> None:
        """Each run makes its own."""

    def _task(self) -> dict[str, Any]:
        if self.config.pmh is None:
            raise PMHError(f"pmh: {self._prog} needs a pmh section in its config, with at least a nuisance.")
        callback = self._make("pmh")
        pmh = {
            name: value
            for name, value in self.config.pmh.init_args.items()
            if name.partition(".")[0] not in ("nuisance", "arm", "signal")
        }
        if self.config.pmh.init_args.signal is not None:
            pmh["signal"] = callback.signal
        defaults = self.parser.get_defaults().trainer
        return {
            "module": partial(self._make, "model"),
            "data": partial(self._make, "data"),
            "nuisance": callback.nuisance,
            "pmh": pmh,
            "start_from": self.config.start_from,
            "trainer": {
                name: value for name, value in vars(self._make("trainer")).items() if value != defaults.get(name)
            },
        }

    def _make(self, section: str) -> Any:
        config = self.config.clone()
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
