"""What a source and a deployment leave in a checkpoint, in a study's data card and in an export."""

import json
from typing import Any

STATE_FORMAT = CARD_FORMAT = EXPORT_FORMAT = 2
_DATA_MODULES = ("TableData", "FolderData")


def todays_state(stored: dict[str, Any]) -> dict[str, Any]:
    return stored | {"inputs": json.dumps(_todays_inputs(json.loads(stored["inputs"]), stored["format"]))}


def todays_card(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["format"] < 2:
        stored = stored | {"has_own_network": stored["network"].startswith("pmh_tasks.own.")}
    return stored | {"inputs": _todays_inputs(stored["inputs"], stored["format"])}


def todays_export(stored: dict[str, Any]) -> dict[str, Any]:
    return stored | {"inputs": _todays_inputs(stored["inputs"], stored["format"])}


def options_of_data(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Those under which today's DataModule gives the rows that an earlier release trained this checkpoint on."""
    if "pool_share" not in checkpoint.get("datamodule_hyper_parameters", {}):
        return {}
    state = next((checkpoint[name] for name in _DATA_MODULES if name in checkpoint), None)
    if state is None or (state["format"] < 2 and not state["safeguards"]):  # 0.1.0 kept no state, and had none
        return {"safeguards": False}
    if state["format"] < 2:  # 0.2.0 took codes for missing values without asking
        columns = json.loads(state["inputs"]).get("columns", [])
        codes = {column["name"]: column["missing_codes"] for column in columns if column.get("missing_codes")}
        return {"missing": codes} if codes else {}
    return {}


def _todays_inputs(inputs: dict[str, Any], format: int) -> dict[str, Any]:
    """Format 1 took every image of over 8 bits to use all of 16."""
    return inputs | {"levels": [0, 2**16 - 1]} if format < 2 and inputs["kind"] == "images" else inputs
