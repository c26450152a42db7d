"""The ``study.json`` of earlier releases. Such a study is closed, since new runs would have other defaults."""

import copy
import re
from typing import Any

STUDY_FORMAT = 3

_PMH_ARMS = ("erm", "augment", "matched", "isotropic", "wrong", "signal")
_CONTROLS = ("isotropic", "wrong", "signal", "constant", "adapted_no_pmh")
#: What each arm was in those releases.
_DESCRIPTIONS = {
    "erm": "the network, trained plainly",
    "augment": "the network, trained on as many perturbed samples as PMH sees",
    "augment_full": "the network, trained with every sample perturbed",
    "matched": "the network, trained with PMH's penalty along the nuisance",
    "isotropic": "the network, with the penalty on noise in all directions",
    "wrong": "the network, with the penalty on noise in a random subspace",
    "signal": "the network, with the penalty along the directions that carry the label",
    "projection": "the network, with the nuisance's subspace removed from every input",
    "self_training": "the network, trained on its own guesses too",
    "batch_norm": "the network, with the deployment's BatchNorm statistics",
    "labelled": "the network, trained on the deployment's labels too",
    "constant": "the commonest class or the mean",
    "linear": "plain logistic or ridge regression",
    "boosting": "gradient-boosted trees",
    "own_scale": "a linear model, with each table standardised by itself",
    "own_scale_labelled": "own_scale, trained on the deployment's labels too",
    "labelled_only": "a linear model of the deployment's labels alone",
    "matched_linear": "a linear model under PMH's penalty",
    "projected_linear": "a linear model, with the nuisance's subspace removed",
    "adapted": "an ensemble that adapts to the deployment, and takes its class shares to be the source's",
    "adapted_no_pmh": "adapted without its penalty",
}


def todays_study(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["format"] >= 3:
        return stored
    content = copy.deepcopy(stored)
    settings, config = content["settings"], content.get("config")
    method = re.match(r"Estimated\('(\w+)'", str(settings.get("nuisance")))
    settings["estimated_from"] = method and method[1]
    if config and config.get("pmh"):
        pmh = config["pmh"]["init_args"]
        pmh["unit"] = pmh.get("unit") or ("rows" if content.get("edition", 1) == 1 else "batches")
        if content.get("edition", 1) == 1 and config["data"]["class_path"].startswith("pmh_tasks.own."):
            config["data"]["init_args"].setdefault("safeguards", False)
    is_direct = {run["arm"]: bool(run.get("model")) for run in content["runs"]}
    records = {arm: _record(arm, is_direct[arm], content) for arm in is_direct}
    trusted = _trusted([arm for arm in is_direct if is_direct[arm]], content)
    if trusted is not None:
        records[trusted[0]]["trusted_because"] = trusted[1]
    return content | {"records": records, "is_closed": True}


def _record(arm: str, is_direct: bool, content: dict[str, Any]) -> dict[str, Any]:
    if arm in content["settings"].get("baselines", {}):
        return {"description": "the network, with your baseline", "callback": {}}
    return {
        "description": _DESCRIPTIONS[arm],
        "is_control": arm in _CONTROLS,
        "is_plain": arm in ("erm", "linear"),
        "is_without_pmh": "adapted" if arm == "adapted_no_pmh" else None,
        "callback": None if is_direct else _callback(arm, content),
    }


def _callback(arm: str, content: dict[str, Any]) -> dict[str, Any]:
    if arm == "projection":
        unnamed = dict.fromkeys(("nuisance", "encoder", "inject"))
        return {"class_path": "pmh_lightning.callbacks.Projection", "init_args": unnamed}
    if arm in (*_PMH_ARMS, "augment_full"):
        return {"pmh": {"arm": arm} if arm in _PMH_ARMS else {"arm": "augment", "fraction": 1.0}}
    return content["rivals"][arm]


def _trusted(direct: list[str], content: dict[str, Any]) -> tuple[str, str] | None:
    if "adapted" in direct:
        return "adapted", "This one was the usual choice. It goes wrong if the class shares differ, unlike today's."
    if content["settings"]["estimated_from"] == "pairs" and "matched_linear" in direct:
        return "matched_linear", "This one was fitted to give the same answer on both sides of your pairs."
    if "linear" in direct and not content["higher_is_better"]:
        return "linear", "This one removes nothing from the inputs."
    return None
