"""``pmh predict`` for a model that needs its task's code: an export of a config and weights, or any checkpoint."""

import io
from pathlib import Path
from typing import Any

import torch
from jsonargparse import Namespace
from torch import Tensor

from pmh_lightning._storage.sparing import write_sparing
from pmh_lightning.cli.base import TaskCLI
from pmh_lightning.cli.configs import built_in_configs
from pmh_lightning.cli.prediction_files import add_output_options, csv_path, write_csv
from pmh_lightning.cli.task_options import TaskOrOwnData, TaskParser
from pmh_lightning.domains.data import TwoDomains
from pmh_lightning.domains.network import SizedByData
from pmh_lightning.errors import PMHError


class _ExportOrTask(TaskOrOwnData):
    def choose(self, parser: TaskParser, namespace: Namespace, values: list[str]) -> None:
        folder, data = Path(values[0]).expanduser(), values[1:]
        if (folder / "study.json").exists():
            raise PMHError(f"{folder} is a study, so export its model first with `pmh export {folder} --out model`.")
        if (folder / "settings.yaml").exists():
            raise PMHError(f"{folder} is from a study in Python. Load its weights.ckpt into your module.")
        if not folder.exists() and values[0].lower() not in built_in_configs():
            raise PMHError(f"{folder} is neither an export nor a task. Give the `--out` folder of `pmh export`.")
        if not (folder / "weights.ckpt").exists():
            super().choose(parser, namespace, values)
            return
        super().choose(parser, namespace, [str(folder / "config.yaml"), *data[1:]])
        parser.apply(namespace, {"ckpt_path": str(folder / "weights.ckpt"), "out": "predictions.csv"})
        if data:
            takes = [name for name in ("deployment", "root") if parser.takes("data", name)]
            if not takes:
                raise PMHError(f"The task of {folder} has its own data, and takes no {data[0]}. Leave that out.")
            parser.apply(namespace, {"data": {"init_args": {takes[0]: data[0]}}})


class PredictCLI(TaskCLI):
    """Without ``--out``, a checkpoint's predictions are saved as ``predict_step`` gave them."""

    _task_argument = (_ExportOrTask, "The folder of an export with the data to predict, or a task or a config file.")

    def add_arguments_to_parser(self, parser: Any) -> None:
        super().add_arguments_to_parser(parser)
        add_output_options(parser)

    def predict(self, **kwargs: Any) -> None:
        given, data = self.setting(self.config, "out"), self.datamodule
        out = given and csv_path(given, str(data.deployment) if isinstance(data, TwoDomains) else None)
        predictions: Any = self.trainer.predict(**kwargs)
        path = Path(self.trainer.log_dir or ".", "predictions.pt")  # every rank must ask for the folder
        if predictions is None or not self.trainer.is_global_zero:
            return
        if out and all(isinstance(batch, Tensor) and batch.ndim in (1, 2) for batch in predictions):
            write_csv(out, self._columns(torch.cat(predictions)), overwrite=self.setting(self.config, "overwrite"))
            return
        file = io.BytesIO()
        torch.save(predictions, file)
        write_sparing(path, file.getvalue())
        print(f"Wrote {path}" + (", as these predictions do not fit a table." if out else ""))

    def _columns(self, predicted: Tensor) -> dict[str, list[str]]:
        classes = self.model.hparams["classes"] if isinstance(self.model, SizedByData) else None
        columns = {"row": [str(row) for row in range(1, len(predicted) + 1)]}
        if predicted.ndim == 1:
            return columns | {"prediction": [classes[value] if classes else str(value) for value in predicted.tolist()]}
        return columns | {f"prediction_{i}": list(map(str, values)) for i, values in enumerate(predicted.T.tolist())}
