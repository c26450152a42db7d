"""The configs that earlier releases exported."""

from typing import Any

#: 0.2.0 put this round the nuisance of a study of 0.1.0, to choose its rank by that version's rule.
_RANKS_AT_GAPS = "pmh_lightning.estimate.resizing.with_ranks_at_gaps"


def todays_config(content: Any) -> Any:
    if isinstance(content, list):
        return [todays_config(item) for item in content]
    if not isinstance(content, dict):
        return content
    if content.get("class_path") == _RANKS_AT_GAPS:
        return todays_config(content["init_args"]["nuisance"])
    return {key: todays_config(value) for key, value in content.items()}
