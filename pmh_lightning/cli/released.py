"""What version 0.1 made of tables and folders goes on as it began: with its defaults, and without the safeguards.

The safeguards change the columns and the splits, so its weights would not fit, and its test rows would be others.
"""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any


def as_it_began(name: str, config: str, options: list[str]) -> list[str]:
    """The arguments for the task or file ``name``, whose ``config`` and ``options`` may be for older results."""
    words = [word for option in options for word in option.split("=", 1)]
    values = dict(pairwise(words))
    study = _older_study(Path(values["--out"]).expanduser()) if "--out" in values else None
    if study is not None and study["data"]["class_path"].startswith(f"pmh_tasks.own.{name.lower()}."):
        config = json.dumps(study, ensure_ascii=False)
    is_older = _is_older_checkpoint(Path(values["--ckpt_path"]).expanduser()) if "--ckpt_path" in values else study
    return ["--config", config, *(["--data.safeguards=false"] if is_older else []), *options]


def _older_study(folder: Path) -> dict[str, Any] | None:
    """Its config. Once it has been resumed, that says itself that there are no safeguards."""
    try:
        config = json.loads((folder / "study.json").read_bytes())["config"]
        is_of_own_data = config["data"]["class_path"].startswith("pmh_tasks.own.")
        return config if is_of_own_data and not config["data"]["init_args"].get("safeguards") else None
    except (OSError, ValueError, KeyError, TypeError):  # the study will name what is wrong with it
        return None


def _is_older_checkpoint(path: Path) -> bool:
    import torch  # here, so that pmh --help need not

    try:
        checkpoint = torch.load(path, map_location="meta", weights_only=True)
        is_of_own_data = "pool_share" in checkpoint["datamodule_hyper_parameters"]
    except Exception:  # the command will name what is wrong with it
        return False
    return is_of_own_data and not any(checkpoint.get(key, {}).get("safeguards") for key in ("TableData", "FolderData"))
