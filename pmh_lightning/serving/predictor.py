"""An exported model with its frozen preprocessing, and the files that hold it."""

import copy
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import pmh_lightning.domains.images.stages
import pmh_lightning.domains.tables.stages  # noqa: F401 (a stored model may name any kind of stage)
from pmh_lightning._storage import models
from pmh_lightning._storage.files import read_json
from pmh_lightning._storage.migrations.data import EXPORT_FORMAT, todays_export
from pmh_lightning._storage.stages import Stage
from pmh_lightning.domains.tables.cells import Decimal
from pmh_lightning.domains.tables.encoding import TableEncoding
from pmh_lightning.errors import PMHError
from pmh_lightning.serving.new_rows import NewRows, of_images, of_table

DESCRIPTION_FILE = "model.json"


class Predictor:
    """An exported model with its preprocessing, which takes a table's rows or images as they come.

    Get one from ``load_model``, and do not construct it yourself.

    Attributes:
        classes: The names of the classes in the order of the probabilities, or None if the model predicts a quantity.
        columns: The names of the columns that the model reads, or None if it reads images.
        about: The arm and seed of the study's run that the model comes from, and the versions that trained it.
    """

    def __init__(self, model: Stage, inputs: dict[str, Any], classes: list[str] | None, about: dict[str, Any]) -> None:
        self._model, self._inputs, self.classes, self.about = model, inputs, classes, about
        self._encoding = TableEncoding.from_dict(inputs) if inputs["kind"] == "table" else None
        self.columns = None if self._encoding is None else self._encoding.names
        # In float32, the last bits of a matrix product depend on how many rows it has.
        self._precise = model if self._encoding is None else copy.deepcopy(model).double()

    def predict(self, data: Any, *, id: str | None = None, decimal: Decimal | None = None) -> pd.DataFrame:
        """Predict each row or image on its own, whatever else ``data`` holds.

        Args:
            data: For a model of tables, pass a DataFrame or a table's path. Its columns are found by name, and others
                are passed over. For a model of images, pass a folder, a file, or a list of files or Pillow images.
            id: The column that names each row. By default it is the one that did so in training, if it is there.
            decimal: The decimal mark, ``"."`` or ``","``, of numbers that are stored as text. By default it follows
                from the numbers.

        Returns:
            A DataFrame with one row for each row or image, in their order and under a DataFrame's own index. The
            columns are the id (or ``row``, counted from 1, or ``file``), ``prediction``, and ``probability_CLASS`` for
            each class. A row of units, a closing total, or a row with no value that the model reads has no prediction.

        Raises:
            PMHError: If a column is lacking, a cell that should hold a number does not, or an image is damaged.
        """
        if self._encoding is None:
            rows = of_images(data, self._inputs["size"], self._inputs["levels"])
        else:
            rows = of_table(data, self._encoding, id, decimal)
        return self._as_table(rows, self._outputs(rows.batches))

    def _outputs(self, batches: Iterable[Tensor]) -> np.ndarray:
        """Probabilities, or the quantity, of shape ``(batch, outputs)``."""
        found = [torch.empty(0, len(self.classes or [None]))]
        with torch.inference_mode():
            for batch in batches:
                outputs = self._precise(batch / 255 if self._encoding is None else batch.double())
                found.append((outputs if self.classes is None else outputs.softmax(dim=1)).float())
        return torch.cat(found).numpy()

    def _as_table(self, rows: NewRows, outputs: np.ndarray) -> pd.DataFrame:
        if self.classes is None:
            table = pd.DataFrame({"prediction": outputs[:, 0]})
        else:
            are_whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in self.classes)
            names = pd.array(list(map(int, self.classes)) if are_whole else self.classes)
            table = pd.DataFrame(outputs, columns=[f"probability_{name}" for name in self.classes])
            table.insert(0, "prediction", names[outputs.argmax(axis=1)])
        table = table.set_axis(rows.with_data).reindex(range(len(rows.ids))).set_axis(rows.ids.index)
        table.insert(0, "id" if rows.ids.name in table else rows.ids.name, rows.ids.array)
        return table

    def _files(self) -> dict[str, bytes]:
        description = {"format": EXPORT_FORMAT, "about": self.about, "classes": self.classes, "inputs": self._inputs}
        return {
            models.MODEL_FILE: models.serialised(self._model),
            DESCRIPTION_FILE: json.dumps(description, indent=2, ensure_ascii=False).encode(),
        }


def load_model(folder: str | Path) -> Predictor:
    """Load the model that ``pmh export`` wrote for a study of two tables or two folders of images.

    Nothing is read from outside the folder, nothing is downloaded, and no stored code is run.

    Args:
        folder: The folder that ``pmh export`` wrote. It may have been moved since.

    Returns:
        The model, whose ``predict`` takes new rows or images.

    Raises:
        PMHError: If the folder holds no such export, or if it is damaged or needs a newer version of this package.

    Example:
        >>> from pmh_lightning import load_model
        >>> load_model("model").predict("new_rows.csv")  # doctest: +SKIP
           row prediction  probability_no  probability_yes
        0    1        yes        0.031250         0.968750
    """
    folder = Path(folder).expanduser()
    if not (folder / DESCRIPTION_FILE).exists():
        raise PMHError(f"{folder} holds no {DESCRIPTION_FILE}. {_advice(folder)}")

    def build(stored: dict[str, Any]) -> Predictor:
        content = todays_export(stored)
        model = models.load(folder / models.MODEL_FILE)
        return Predictor(model, content["inputs"], content["classes"], content["about"])

    return read_json(folder / DESCRIPTION_FILE, EXPORT_FORMAT, "an exported model", build, "Copy or export it again.")


def _advice(folder: Path) -> str:
    if (folder / "study.json").exists():
        return f"It is a study, so export its model first with `pmh export {folder} --out model`."
    if (folder / "weights.ckpt").exists():
        return f"This export needs its task's code. Run it with `pmh predict {folder}`."
    return "Give the `--out` folder of `pmh export`."
