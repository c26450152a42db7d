"""An exported model as an ONNX graph, with its preprocessing, which is tried with onnxruntime before it is kept."""

import json
import logging
import warnings
from typing import Any

import numpy as np
import onnx
import onnxruntime
import onnxscript  # noqa: F401 (torch's exporter needs it, and would not name the extra)
import pandas as pd
import torch
from torch import Tensor, nn

from pmh_lightning.domains.tables.encoding import Categories, Numbers, TableEncoding
from pmh_lightning.errors import PMHError
from pmh_lightning.serving.predictor import Predictor

ONNX_FILE = "model.onnx"

_FORMAT = 1
_OPSET = 18
_ROWS_TRIED, _IMAGES_TRIED = 200, 3
_TOLERANCE = 1e-3


def graph_of(predictor: Predictor) -> bytes:
    encoding, output = predictor._encoding, "prediction" if predictor.classes is None else "probabilities"
    front = _FromBytes(predictor._inputs["size"]) if encoding is None else _FromColumns(encoding)
    graph = _traced(_Whole(front, predictor), front.example(), output)
    described: dict[str, Any] = {"format": _FORMAT, "classes": predictor.classes}
    if isinstance(front, _FromColumns):
        described |= {"numbers": [c.name for c in front.numbers], "categories": [c.name for c in front.categories]}
        if front.categories:
            _take_text(graph, front.categories)
    onnx.helper.set_model_props(graph, {name: json.dumps(value) for name, value in described.items()})
    content: bytes = graph.SerializeToString()
    _require_agreement(content, predictor, front)
    return content


class _FromBytes(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def example(self, rows: int = 2) -> dict[str, Tensor]:
        shape, generator = (rows, 3, self._size, self._size), torch.Generator().manual_seed(0)
        return {"pixels": torch.randint(256, shape, generator=generator, dtype=torch.uint8)}

    def forward(self, pixels: Tensor) -> Tensor:
        return pixels.float() / 255


class _FromColumns(nn.Module):
    """``TableEncoding.encode`` for the numbers, and for each category's place among its values."""

    def __init__(self, encoding: TableEncoding) -> None:
        super().__init__()
        self.numbers = [column for column in encoding.columns if isinstance(column, Numbers)]
        self.categories = [column for column in encoding.columns if isinstance(column, Categories)]
        most = max((len(column.missing_codes) for column in self.numbers), default=0) + 1
        self._codes = torch.tensor([[*c.missing_codes, *[torch.nan] * most][:most] for c in self.numbers])
        statistics = torch.tensor([[c.fill, c.mean, c.scale] for c in self.numbers], dtype=torch.float64)
        self._fill, self._mean, self._scale = (column.clone() for column in statistics.view(-1, 3).T)
        slots = torch.tensor([(i, place) for i, c in enumerate(self.categories) for place in range(c.width)])
        self._owner, self._place = (column.clone() for column in slots.view(-1, 2).T)
        is_category = torch.tensor([isinstance(c, Categories) for c in encoding.columns for _ in range(c.width)])
        self._order = is_category.argsort(stable=True).argsort()

    def example(self) -> dict[str, Tensor]:
        numbers, places = torch.zeros(2, len(self.numbers)).double(), torch.zeros(2, len(self.categories)).long()
        return {name: values for name, values in (("numbers", numbers), ("places", places)) if values.numel()}

    def forward(self, *inputs: Tensor) -> Tensor:
        blocks = []
        if self.numbers:
            is_missing = inputs[0].isnan() | (inputs[0].float()[:, :, None] == self._codes).any(dim=2)
            blocks.append(((torch.where(is_missing, self._fill, inputs[0]) - self._mean) / self._scale).float())
        if self.categories:
            blocks.append((inputs[-1].index_select(1, self._owner) == self._place).float())
        return torch.cat(blocks, dim=1).index_select(1, self._order)


class _Whole(nn.Module):
    def __init__(self, front: nn.Module, predictor: Predictor) -> None:
        super().__init__()
        self.front, self.model, self._of_classes = front, predictor._model, predictor.classes is not None

    def forward(self, inputs: list[Tensor]) -> Tensor:
        outputs = self.model(self.front(*inputs))
        return outputs.softmax(dim=1) if self._of_classes else outputs[:, 0]


def _traced(model: nn.Module, example: dict[str, Tensor], output: str) -> onnx.ModelProto:
    logger = logging.getLogger("torch.onnx")
    shapes, level = ([{0: "rows"}] * len(example),), logger.level
    options: dict[str, Any] = {"input_names": list(example), "output_names": [output], "dynamic_shapes": shapes}
    try:
        logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                model.eval(), ([*example.values()],), opset_version=_OPSET, verbose=False, **options
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).partition("\n")[0]
        raise PMHError(f"`onnx`: torch cannot write this model as a graph ({reason}). Leave `--onnx` out.") from error
    finally:
        logger.setLevel(level)
    assert program is not None
    graph = program.model_proto
    for node in graph.graph.node:
        del node.metadata_props[:]  # they quote the source code, with this machine's paths
    return graph


def _take_text(model: onnx.ModelProto, categories: list[Categories]) -> None:
    """Puts the input ``categories``, of text, in front of the input ``places``."""
    make, graph = onnx.helper, model.graph
    texts, places = ([f"{kind}_{i}" for i in range(len(categories))] for kind in ("category_text", "category_place"))
    nodes = [make.make_node("Split", ["categories"], texts, axis=1, num_outputs=len(texts))]
    for text, place, column in zip(texts, places, categories, strict=True):
        table: dict[str, Any] = {"keys_strings": column.values, "values_int64s": list(range(column.width))}
        nodes.append(make.make_node("LabelEncoder", [text], [place], domain="ai.onnx.ml", default_int64=-1, **table))
    for node in reversed([*nodes, make.make_node("Concat", places, ["places"], axis=1)]):
        graph.node.insert(0, node)
    graph.input[-1].CopyFrom(make.make_tensor_value_info("categories", onnx.TensorProto.STRING, ["rows", len(texts)]))
    model.opset_import.append(make.make_opsetid("ai.onnx.ml", 2))


def _require_agreement(graph: bytes, predictor: Predictor, front: _FromBytes | _FromColumns) -> None:
    if isinstance(front, _FromBytes):
        pixels = front.example(_IMAGES_TRIED)["pixels"]
        feeds, expected = {"pixels": pixels.numpy()}, predictor._outputs([pixels])
    else:
        feeds, table = _made_up_rows(front)
        with warnings.catch_warnings(action="ignore"):
            expected = predictor.predict(table).iloc[:, 1 + (predictor.classes is not None) :].to_numpy()
    found = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"]).run(None, feeds)[0]
    has_prediction = ~np.isnan(expected).all(axis=1)  # a made-up row may have no value at all
    found, expected = found.reshape(expected.shape)[has_prediction], expected[has_prediction]
    errors = np.abs(found - expected).max(axis=1)
    size = 1 if predictor.classes else expected.std() + 1e-2 * np.abs(expected).max()
    # Rounding can send the odd row down another branch of a tree.
    if not (errors <= _TOLERANCE * size).mean() >= 0.99:
        raise PMHError(
            f"`onnx`: under onnxruntime, the graph's outputs are off by {errors.max():.2g}. Leave `--onnx` out."
        )


def _made_up_rows(front: _FromColumns) -> tuple[dict[str, np.ndarray], pd.DataFrame]:
    """Like the training rows, with gaps, codes and unknown categories, as the graph's inputs and as a table."""
    random, feeds = np.random.default_rng(0), {}
    numbers = {c.name: random.normal(c.mean, c.scale, _ROWS_TRIED) for c in front.numbers}
    for column in front.numbers:
        numbers[column.name][random.integers(_ROWS_TRIED, size=8)] = random.choice([np.nan, *column.missing_codes], 8)
    texts = {
        c.name: random.choice([*c.values, "an unknown value"], _ROWS_TRIED).astype(object) for c in front.categories
    }
    for name, columns in (("numbers", numbers), ("categories", texts)):
        if columns:
            feeds[name] = np.column_stack(list(columns.values()))
    return feeds, pd.DataFrame(numbers | texts)
