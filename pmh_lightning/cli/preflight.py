"""``pmh preflight``."""

import argparse
from pathlib import Path

from lightning.pytorch.cli import LightningArgumentParser

from pmh_lightning.cli.configs import with_config
from pmh_lightning.cli.factory import FactoryCLI
from pmh_lightning.errors import PMHError
from pmh_lightning.estimate import Outlook, preflight
from pmh_lightning.nuisance import Nuisance
from pmh_lightning.report.rendering import save_figure
from pmh_lightning.study.running.runner import preflight_of_task

_SPECTRUM = "spectrum.png"
_PLOT_HELP = "The .png, .pdf or .svg file to write the plot of the estimate's eigenvalues to."


def run(command: str, arguments: list[str]) -> None:
    if arguments and arguments[0].lower().endswith(".safetensors"):
        _preflight_of_file(arguments)
    else:
        _PreflightCLI(with_config(arguments)).run_preflight()


class _PreflightCLI(FactoryCLI):
    _prog = "pmh preflight"

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--plot", type=str, default=_SPECTRUM, help=_PLOT_HELP)

    def run_preflight(self) -> None:
        _show(preflight_of_task(**self._task()), self.config.plot)


def _preflight_of_file(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("pmh preflight")
    parser.add_argument("estimate", help="The .safetensors file that the `save` method of a nuisance wrote.")
    parser.add_argument("--data", help="A .npz file with training samples as x and their labels as y.")
    parser.add_argument("--shifted", help="A .npz file with deployment samples as x and their labels as y.")
    parser.add_argument("--plot", default=_SPECTRUM, help=_PLOT_HELP)
    given = parser.parse_args(arguments)
    _show(preflight(Nuisance.load(given.estimate), given.data, shifted=given.shifted), given.plot)


def _show(outlook: Outlook, plot: str) -> None:
    print(outlook)
    if outlook.spectra:
        path = Path(plot).expanduser()
        try:
            save_figure(outlook.plot(), path := path.with_suffix(path.suffix or ".png"), dpi=150)
        except ValueError as error:
            raise PMHError(f"`plot`: {error}") from None
        print(f"Wrote {path}")
