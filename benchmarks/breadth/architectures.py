"""The architectures, each with the place for δ and the features that were written down from reading its source.

Each has its full depth and width, random weights, and a batch of two small inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import peft
import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn
from torch.nn import functional as F
from torch_geometric import nn as graphs
from torch_geometric.data import Batch, Data, HeteroData

CLASSES = 5
#: A model, one batch, and the function of the two that gives the loss.
Setup = tuple[nn.Module, Any, Callable[[Any, Any], Tensor]]


@dataclass(frozen=True)
class Architecture:
    """``place`` and ``features`` are in the words that the callback announces them in."""

    library: str
    name: str
    make: Callable[[str], Setup]
    place: str
    features: str


def _labels(*shape: int) -> Tensor:
    return torch.randint(CLASSES, shape)


def _of_every_output(model: nn.Module, batch: Any) -> Tensor:
    """Auxiliary classifiers learn the same labels as the main one."""
    output = model(batch[0])
    outputs = [output] if isinstance(output, Tensor) else output.values() if isinstance(output, dict) else output
    return torch.stack([F.cross_entropy(logits, batch[1]) for logits in outputs]).sum()


def _classifier(name: str, shape: tuple[int, ...] = (3, 64, 64), **options: Any) -> Setup:
    model = torchvision.models.get_model(name, num_classes=CLASSES, **options)
    return model, (torch.rand(2, *shape), _labels(2)), _of_every_output


def _segmenter(name: str, **options: Any) -> Setup:
    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=CLASSES, **options)
    return model, (torch.rand(2, 3, 64, 64), _labels(2, 64, 64)), _of_every_output


def _detector(name: str, **options: Any) -> Setup:
    if "rcnn" in name:
        options |= {"box_batch_size_per_image": 4, "rpn_post_nms_top_n_train": 20}
    if "ssd" not in name:
        options |= {"min_size": 64, "max_size": 96}
    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=CLASSES, **options)
    images = [torch.rand(3, 64, width) for width in (64, 80)]
    targets = [{"boxes": torch.tensor([[8.0, 8, 50, 56]]), "labels": torch.tensor([1])} for _ in images]
    for image, target in zip(images, targets, strict=True):
        if name.startswith("mask"):
            target["masks"] = (image[:1] > 0.5).to(torch.uint8)
        if name.startswith("keypoint"):
            target["keypoints"] = torch.tensor([20.0, 20, 1]).repeat(1, 17, 1)
    return model, (images, targets), lambda model, batch: torch.stack(list(model(*batch).values())).sum()


def _timm(name: str, size: int = 64, **options: Any) -> Setup:
    model = timm.create_model(name, num_classes=CLASSES, **options)
    return model, (torch.rand(2, 3, size, size), _labels(2)), _of_every_output


def _text(labels: Tensor | None = None) -> dict[str, Tensor]:
    ids, mask = torch.randint(5, 1000, (2, 12)), (torch.arange(12) < torch.tensor([[12], [9]])).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.clone() if labels is None else labels}


def _transformer(name: str, batch: Callable[[], dict[str, Any]] = _text, **config: Any) -> Setup:
    kind = getattr(transformers, name)
    return kind(kind.config_class(**config)), batch(), lambda model, batch: model(**batch).loss


def _with_lora(name: str) -> Setup:
    model, batch, loss = _transformer(name.split()[0], lambda: _text(_labels(2)), num_labels=CLASSES)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["query", "value", "classifier"])), batch, loss


def _pixels(labels: Any, *shape: int) -> Callable[[], dict[str, Any]]:
    return lambda: {"pixel_values": torch.rand(2, *shape), "labels": labels()}


def _captioned() -> dict[str, Any]:
    return {"input_ids": _text()["input_ids"], "pixel_values": torch.rand(2, 3, 64, 64), "return_loss": True}


def _boxes() -> list[dict[str, Tensor]]:
    return [{"class_labels": _labels(1), "boxes": torch.tensor([[0.5, 0.5, 0.2, 0.3]])} for _ in range(2)]


def _graph() -> Data:
    return Data(torch.randn(20, 16), torch.randint(20, (2, 60)), edge_attr=torch.randn(60, 4), y=_labels(20))


def _node_classifier(name: str, **options: Any) -> Setup:
    def loss(model: nn.Module, data: Data) -> Tensor:
        return F.cross_entropy(model(data.x, data.edge_index, edge_attr=data.edge_attr), data.y)

    return getattr(graphs, name)(16, 64, 3, CLASSES, **options), Batch.from_data_list([_graph(), _graph()]), loss


def _heterogeneous(name: str) -> Setup:
    """The type that is predicted comes last, so that order cannot tell it from the others."""
    data = HeteroData()
    data["author"].x, data["paper"].x, data["paper"].y = torch.randn(20, 16), torch.randn(20, 16), _labels(20)
    data["author", "writes", "paper"].edge_index = torch.randint(20, (2, 60))
    data["paper", "by", "author"].edge_index = data["author", "writes", "paper"].edge_index.flip(0)
    model = graphs.to_hetero(graphs.GraphSAGE(16, 64, 3, CLASSES, jk="last"), data.metadata())
    return model, data, lambda model, b: F.cross_entropy(model(b.x_dict, b.edge_index_dict)["paper"], b["paper"].y)


def _molecules(name: str) -> Setup:
    def all_pairs(pos: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:  # PyG's search needs a compiled extension
        edges = ((batch[:, None] == batch) & ~torch.eye(len(batch), dtype=torch.bool)).nonzero().T
        return edges, (pos[edges[0]] - pos[edges[1]]).norm(dim=1)

    batch = torch.randint(1, 9, (12,)), torch.randn(12, 3), torch.arange(12) // 6, torch.randn(2, 1)
    return graphs.SchNet(interaction_graph=all_pairs), batch, lambda model, b: F.mse_loss(model(*b[:3]), b[3])


def _into(name: str) -> str:
    return f"the input of {name!r}"


def _levels(side: str, count: int, name: str) -> str:
    return f"the {side}s {', '.join(repr(str(level)) for level in range(count))} of {name!r}"


def _after(name: str) -> str:
    return f"the output of {name!r}"


_X, _IMAGES, _PIXELS = "the input 'x'", "the input 'images.*'", "the input 'pixel_values'"
_SMOLLM: dict[str, Any] = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
}

_TORCHVISION: list[tuple[Any, ...]] = [
    ("resnet18", _classifier, _X, _into("fc")),
    ("resnet50", _classifier, _X, _into("fc")),
    ("resnet101", _classifier, _X, _into("fc")),
    ("resnet152", _classifier, _X, _into("fc")),
    ("densenet121", _classifier, _X, _into("classifier")),
    ("mobilenet_v3_large", _classifier, _X, _into("classifier.3")),
    ("efficientnet_b0", _classifier, _X, _into("classifier.1")),
    ("squeezenet1_1", _classifier, _X, _into("classifier.1")),
    ("convnext_tiny", _classifier, _X, _into("classifier.2")),
    ("swin_t", _classifier, _X, _into("head")),
    ("vit_b_16", partial(_classifier, image_size=64), _X, _into("heads.head")),
    ("googlenet", partial(_classifier, init_weights=False), _X, _into("fc")),
    ("inception_v3", partial(_classifier, shape=(3, 299, 299), init_weights=False), _X, _into("fc")),
    ("r3d_18", partial(_classifier, shape=(3, 4, 32, 32)), _X, _into("fc")),
    ("fcn_resnet50", partial(_segmenter, aux_loss=True), _X, _into("classifier.4")),
    ("deeplabv3_mobilenet_v3_large", partial(_segmenter, aux_loss=True), _X, _into("classifier.4")),
    ("lraspp_mobilenet_v3_large", _segmenter, "the input 'input'", "the inputs 'low', 'high' of 'classifier'"),
    ("fasterrcnn_resnet50_fpn", _detector, _IMAGES, _levels("output", 4, "backbone")),
    ("maskrcnn_resnet50_fpn", _detector, _IMAGES, _levels("output", 4, "backbone")),
    ("keypointrcnn_resnet50_fpn", _detector, _IMAGES, _levels("output", 4, "backbone")),
    ("retinanet_resnet50_fpn", _detector, _IMAGES, _levels("input", 5, "head")),
    ("fcos_resnet50_fpn", _detector, _IMAGES, _levels("input", 5, "head")),
    ("ssdlite320_mobilenet_v3_large", _detector, _IMAGES, _levels("input", 6, "head")),
]
_TIMM: list[tuple[Any, ...]] = [
    ("resnest14d", _timm, _X, _into("fc")),
    ("hrnet_w18_small", _timm, _X, _into("classifier")),
    ("nf_resnet26", _timm, _X, _into("head.fc")),
    ("mobilevit_s", _timm, _X, _into("head.fc")),
    ("mixer_s16_224", partial(_timm, img_size=64), _X, _into("head")),
    ("eva02_tiny_patch14_224", partial(_timm, size=56, img_size=56), _X, _into("head")),
    ("levit_128s", partial(_timm, img_size=64), _X, _into("head")),
    # Its two heads read different tokens of the last norm's output.
    ("deit_tiny_distilled_patch16_224", partial(_timm, img_size=64), _X, _after("norm")),
]
_TRANSFORMERS: list[tuple[Any, ...]] = [
    ("BertForMaskedLM", _transformer, _after("bert.embeddings.word_embeddings"), _into("cls.predictions.decoder")),
    (
        "BertForSequenceClassification with LoRA",
        _with_lora,
        _after("base_model.model.bert.embeddings.word_embeddings"),
        _into("base_model.model.classifier"),
    ),
    (
        "RobertaForSequenceClassification",
        partial(_transformer, batch=lambda: _text(_labels(2)), num_labels=CLASSES),
        _after("roberta.embeddings.word_embeddings"),
        _into("classifier.out_proj"),
    ),
    (
        "DistilBertForTokenClassification",
        partial(_transformer, batch=lambda: _text(_labels(2, 12)), num_labels=CLASSES),
        _after("distilbert.embeddings.word_embeddings"),
        _into("classifier"),
    ),
    ("GPT2LMHeadModel", _transformer, _after("transformer.wte"), _into("lm_head")),
    (
        "LlamaForCausalLM",  # at the size of SmolLM2-135M
        partial(_transformer, num_key_value_heads=3, tie_word_embeddings=True, **_SMOLLM),
        _after("model.embed_tokens"),
        _into("lm_head"),
    ),
    (
        "T5ForConditionalGeneration",
        partial(_transformer, decoder_start_token_id=0),
        _after("encoder.embed_tokens"),
        _into("lm_head"),
    ),
    (
        "WhisperForConditionalGeneration",
        partial(
            _transformer,
            batch=lambda: {"input_features": torch.randn(2, 80, 40), "labels": _labels(2, 6)},
            max_source_positions=20,
        ),
        "the input 'input_features'",
        _into("proj_out"),
    ),
    (
        "Wav2Vec2ForCTC",
        partial(_transformer, batch=lambda: {"input_values": torch.randn(2, 8000), "labels": 1 + _labels(2, 4)}),
        "the input 'input_values'",
        _into("lm_head"),
    ),
    (
        "SegformerForSemanticSegmentation",
        partial(_transformer, batch=_pixels(lambda: _labels(2, 64, 64), 3, 64, 64), num_labels=CLASSES),
        _PIXELS,
        _into("decode_head.classifier"),
    ),
    (
        "YolosForObjectDetection",
        partial(_transformer, batch=_pixels(_boxes, 3, 64, 64), num_labels=CLASSES, num_detection_tokens=10),
        _PIXELS,
        _into("class_labels_classifier"),
    ),
    (
        "VideoMAEForVideoClassification",
        partial(
            _transformer,
            batch=_pixels(lambda: _labels(2), 4, 3, 32, 32),
            num_labels=CLASSES,
            num_frames=4,
            image_size=32,
        ),
        _PIXELS,
        _into("classifier"),
    ),
    (
        "CLIPModel",
        partial(_transformer, batch=_captioned, vision_config={"image_size": 64}),
        _PIXELS,
        _into("visual_projection"),
    ),
]
_PYG: list[tuple[Any, ...]] = [
    ("GCN", _node_classifier, _X, _into("convs.2")),
    ("GraphSAGE", _node_classifier, _X, _into("convs.2")),
    ("GAT", partial(_node_classifier, edge_dim=4, dropout=0.1), _X, _into("convs.2")),
    ("GIN", partial(_node_classifier, norm="batch_norm", jk="cat"), _X, _into("lin")),
    ("GraphSAGE by to_hetero", _heterogeneous, "the input 'x.paper'", _into("lin.paper")),
    ("SchNet", _molecules, "the input 'pos'", _into("lin2")),
]

_LIBRARIES = {"torchvision": _TORCHVISION, "timm": _TIMM, "transformers": _TRANSFORMERS, "PyG": _PYG}
ARCHITECTURES = {row[0]: Architecture(library, *row) for library, rows in _LIBRARIES.items() for row in rows}
