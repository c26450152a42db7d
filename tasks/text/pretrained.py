from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pmh_lightning.errors import PMHError


@contextmanager
def loading(pretrained: str, kind: str) -> Iterator[str]:
    """Yields what ``from_pretrained`` takes. A failure in the block is put down to ``model.pretrained``."""
    try:
        yield str(Path(pretrained).expanduser()) if pretrained.startswith("~") else pretrained
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise refusal(pretrained, f"could not be loaded ({cause})", kind) from error


def require_vocabulary(tokenizer: Any, pretrained: str, kind: str) -> None:
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes up when the files are absent
        raise refusal(pretrained, "has no vocabulary.", kind)


def refusal(pretrained: str, problem: str, kind: str) -> PMHError:
    return PMHError(
        f"`model.pretrained`: {pretrained!r} {problem} Give the name on Hugging Face of {kind}, or a folder with its "
        "weights and its tokeniser."
    )
