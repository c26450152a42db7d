"""``pmh diagnose``."""

from pathlib import Path
from typing import Any

from lightning.pytorch import seed_everything
from lightning.pytorch.cli import LightningArgumentParser

from pmh_lightning.cli.base import checkpoint_at, note_untrained
from pmh_lightning.cli.factory import FactoryCLI
from pmh_lightning.diagnosis import diagnose
from pmh_lightning.diagnosis.checkpoints import named
from pmh_lightning.domains.network import SizedByData
from pmh_lightning.nuisance import InPixels

_OPTIONS: dict[str, tuple[Any, str]] = {
    "layers": (str, "The names of the layers to measure. By default they are a few stages of the encoder."),
    "mean": (float, "The mean that the images were normalised with. By default it is that of the config's nuisance."),
    "std": (float, "The standard deviation that the images were normalised with. By default it is the nuisance's."),
    "noise": (
        float,
        "The standard deviations of Gaussian noise to test. By default there are four that suit the inputs.",
    ),
    "corruptions": (
        str,
        "The corruptions of images to test, out of noise, blur, brightness, contrast, jpeg, occlusion and rotation. "
        "By default all are tested.",
    ),
    "radii": (
        float,
        "The largest change of any input value that the FGSM and PGD attacks may make. By default there are three "
        "radii that suit the inputs.",
    ),
}


def run(command: str, arguments: list[str]) -> None:
    _DiagnoseCLI(arguments).run_diagnosis()


class _DiagnoseCLI(FactoryCLI):
    _prog = "pmh diagnose"
    _description = "Finds where trained checkpoints are fragile, with no training."

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument(
            "--out", type=str, required=True, help="The folder to write the report and the measurements into."
        )
        parser.add_argument(
            "--ckpt_path", type=str, nargs="+", help="The checkpoint to examine, or several to set side by side."
        )
        parser.add_argument(
            "--rows",
            type=int | None,
            default=1000,
            help="The number of test samples that are drawn, or null for all of them.",
        )
        parser.add_argument(
            "--attack_steps", type=int, default=10, help="The number of gradient steps in each PGD attack."
        )
        for name, (kind, purpose) in _OPTIONS.items():
            parser.add_argument(f"--{name}", type=kind, nargs="*", help=purpose)

    def run_diagnosis(self) -> None:
        config, checkpoints = self.config, named(self.config.ckpt_path or [])
        if not checkpoints:
            note_untrained()
        self._adopt_hyperparameters(list(checkpoints.values()))
        options = {name: config[name] for name in (*_OPTIONS, "rows", "attack_steps", "out")}
        if config.pmh is not None:
            options |= {name: config.pmh.init_args[name] for name in ("encoder", "inject")}
            units = self._make("pmh").nuisance
            if isinstance(units, InPixels) and units.clamp == (0, 1) and config.mean is None and config.std is None:
                options |= {"mean": units.mean, "std": units.std}
        seed_everything(0, verbose=False)
        model, data = self._make("model"), self._make("data")
        if isinstance(model, SizedByData):  # that of tables or folders has no layers until it has met the data
            model.size_by(data, "test")
        diagnose(
            model,
            data,
            checkpoints=checkpoints,
            score=config.study.score,
            higher_is_better=config.study.higher_is_better,
            trainer={name: config.trainer[name] for name in ("accelerator", "precision")},
            **options,
        )

    def _adopt_hyperparameters(self, paths: list[Path]) -> None:
        """As ``pmh test`` does, so that a model that was trained with other arguments need not have them again."""
        if paths and paths[0].suffix == ".ckpt" and paths[0].exists():
            known = set(self.config.model.get("init_args", {}).keys())
            saved = {
                name: value
                for name, value in checkpoint_at(paths[0]).get("hyper_parameters", {}).items()
                if name in known
            }
            self.config = self.parser.parse_object({"model": {"init_args": saved}}, self.config)
