"""``pmh study``."""

from typing import Any

import yaml
from lightning.pytorch.cli import LightningArgumentParser

from pmh_lightning.cli.factory import FactoryCLI
from pmh_lightning.cli.recipe import recipe_of
from pmh_lightning.study import study
from pmh_lightning.study.running.launchers.base import Jobs
from pmh_lightning.study.running.runner import Origin

_OF_ONE_CALL = ("out", "seeds", "arms", "jobs", "slurm")


def run(command: str, arguments: list[str]) -> None:
    _StudyCLI(arguments).run_study()


class _StudyCLI(FactoryCLI):
    _prog = "pmh study"
    _description = "Trains PMH and its alternatives on several seeds, recommends a model, and says whether PMH helped."

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument(
            "--out",
            type=str,
            required=True,
            help="The folder to write the study into. Runs that it holds already are not repeated.",
        )
        parser.add_argument(
            "--seeds",
            type=int | None,
            help="The number of seeds that each arm is trained on. By default it is 5, or one for each fold.",
        )
        parser.add_argument(
            "--arms",
            type=str,
            nargs="+",
            help="The arms to train, such as erm (plain training), augment and matched (PMH). By default all that "
            "apply are trained.",
        )
        parser.add_argument(
            "--jobs",
            type=Jobs,
            default=1,
            help="The number of runs that go side by side, each on one device, or auto for one on each GPU.",
        )
        parser.add_argument(
            "--slurm",
            type=dict[str, Any] | None,
            help="Submit the runs as SLURM array jobs with these parameters, as in '{time: 60, gpus_per_node: 1}'.",
        )

    def run_study(self) -> None:
        arms = self.config.arms and [
            a.strip().lower() for given in self.config.arms for a in given.split(",") if a.strip()
        ]
        config = yaml.safe_load(self.parser.dump(self.config, skip_none=False))
        study(
            **self._task(),
            out=self.config.out,
            seeds=self.config.seeds,
            arms=arms,
            jobs=self.config.jobs,
            slurm=self.config.slurm,
            _origin=Origin(
                recipe_of(self.parser, self.config), {k: v for k, v in config.items() if k not in _OF_ONE_CALL}
            ),
            **vars(self._make("study")),
        )
