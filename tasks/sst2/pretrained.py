from pathlib import Path
from typing import Any

from transformers import AutoModel, AutoTokenizer

from pmh_lightning.errors import PMHError

_ADVICE = "Give the name on Hugging Face of an encoder such as BERT, or a folder with its weights and its tokeniser."


def load_encoder(pretrained: str) -> tuple[Any, Any]:
    """The transformer and its tokeniser."""
    source = str(Path(pretrained).expanduser()) if pretrained.startswith("~") else pretrained
    try:
        transformer, tokenizer = AutoModel.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise PMHError(f"model.pretrained: {pretrained!r} could not be loaded ({cause}) {_ADVICE}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes up when the files are absent
        raise PMHError(f"model.pretrained: {pretrained!r} has no vocabulary. {_ADVICE}")
    if tokenizer.pad_token is None or transformer.config.is_encoder_decoder:
        raise PMHError(f"model.pretrained: {pretrained!r} is a {transformer.config.model_type} model. {_ADVICE}")
    return transformer, tokenizer
