from typing import Any

from pmh_lightning.errors import PMHError


def require_known_format(owner: str, state: dict[str, Any], newest: int) -> None:
    if state["format"] > newest:
        raise PMHError(
            f"The checkpoint's {owner} state has format {state['format']}, which is newer than this version can read. "
            "Upgrade pmh-lightning."
        )
