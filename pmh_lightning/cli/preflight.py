"""``pmh preflight``."""

from pathlib import Path
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser

from pmh_lightning.cli.factory import FactoryCLI
from pmh_lightning.cli.parser import Parser
from pmh_lightning.errors import PMHError
from pmh_lightning.estimate import Outlook, preflight
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.report.rendering import save_figure
from pmh_lightning.study.running.runner import preflight_of_task


def run(command: str, arguments: list[str]) -> None:
    if arguments and arguments[0].lower().endswith(".safetensors"):
        _preflight_of_file(arguments)
    else:
        _PreflightCLI(arguments).run_preflight()


class _PreflightCLI(FactoryCLI):
    _prog = "pmh preflight"
    _description = "Says, before training, whether PMH can work with a task's nuisance or with a saved estimate."

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        _add_plot_option(parser)

    def run_preflight(self) -> None:
        _show(preflight_of_task(**self._task()), self.config.plot)


def _preflight_of_file(arguments: list[str]) -> None:
    parser = Parser(prog="pmh preflight")
    parser.add_argument("estimate", help="The .safetensors file that the `save` method of a nuisance wrote.")
    parser.add_argument("--data", help="A .npz file with training samples as x and their labels as y.")
    parser.add_argument("--shifted", help="A .npz file with deployment samples as x and their labels as y.")
    _add_plot_option(parser)
    given = parser.parse_args(arguments)
    _show(preflight(Nuisance.load(given.estimate), given.data, shifted=given.shifted), given.plot)


def _add_plot_option(parser: Any) -> None:
    description = "The .png, .pdf or .svg file to write the plot of the estimate's eigenvalues to."
    parser.add_argument("--plot", type=str, default="spectrum.png", help=description)


def _show(outlook: Outlook, plot: str) -> None:
    print(outlook)
    if outlook.spectra:
        path = Path(plot).expanduser().with_suffix(Path(plot).suffix or ".png")
        try:
            save_figure(outlook.plot(), path, dpi=150)
        except ValueError as error:
            raise PMHError(f"`plot`: {error}") from None
        print(f"Wrote {path}")
