"""``pmh study``."""

from lightning.pytorch.cli import LightningArgumentParser

from pmh_lightning.cli.configs import with_config
from pmh_lightning.cli.factory import FactoryCLI
from pmh_lightning.cli.recipe import recipe_of
from pmh_lightning.study import study


def run(command: str, arguments: list[str]) -> None:
    _StudyCLI(with_config(arguments)).run_study()


class _StudyCLI(FactoryCLI):
    _prog = "pmh study"

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--out", type=str, required=True, help="The study's folder.")
        parser.add_argument("--seeds", type=int, default=5, help="How many seeds.")
        parser.add_argument("--arms", type=str, nargs="+", help="Which arms. By default, all.")

    def run_study(self) -> None:
        arms = self.config.arms and [
            a.strip().lower() for given in self.config.arms for a in given.split(",") if a.strip()
        ]
        study(
            **self._task(),
            out=self.config.out,
            seeds=self.config.seeds,
            arms=arms,
            _recipe=recipe_of(self.parser, self.config),
            **vars(self._make("study")),
        )
