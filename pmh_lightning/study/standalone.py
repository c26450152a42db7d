"""A run's model, in the form that needs neither its class nor its training data."""

import pkgutil
import warnings
from pathlib import Path
from typing import Any

import torch

from pmh_lightning import _portable
from pmh_lightning._storage.files import side_tensors
from pmh_lightning.errors import DataWarning, PMHError
from pmh_lightning.nuisance import Subspace
from pmh_lightning.nuisance.factor import factor, orthonormal
from pmh_lightning.nuisance.files import from_plain
from pmh_lightning.study.data_card import DataCard
from pmh_lightning.study.result import PROJECTION_FILE, Job, Run, StudyResult

_OWN_DATA = "pmh_tasks.own."
_OF_TRAINING_ALONE = ("optimizer_states", "lr_schedulers", "callbacks")
#: The share of a run's predictions that must come out the same again. Another device rounds otherwise.
_LEAST_AGREEMENT = 0.99


class CannotStandAlone(PMHError):
    """The run's checkpoint can still be exported."""


def card_and_model(result: StudyResult, folder: Path, run: Run) -> tuple[DataCard, _portable.Stage] | None:
    """None unless the study is of a user's tables or folders."""
    if (card := DataCard.load(folder)) is not None:
        return card, model_of(result, folder, run, card.network)
    if result.config is None or not result.config["data"]["class_path"].startswith(_OWN_DATA):
        return None
    model = model_of(result, folder, run, result.config["model"]["class_path"])
    return _card_from_the_data(result.config, model, Job(run.arm, run.seed).folder_in(folder)), model


def model_of(result: StudyResult, folder: Path, run: Run, network: str) -> _portable.Stage:
    """``network`` is the path of the class that a run's checkpoint is of."""
    own = Job(run.arm, run.seed).folder_in(folder)
    if run.model or (own / _portable.MODEL_FILE).exists():
        return _portable.load(own / (run.model or _portable.MODEL_FILE))
    if not network.startswith(_OWN_DATA):
        raise CannotStandAlone(f"its network, {network}, belongs to neither the `tables` task nor the `folders` task")
    checkpoint = checkpoint_of(own, run)
    model = pkgutil.resolve_name(network).from_saved(checkpoint).portable()
    if "callbacks" not in checkpoint:
        return model
    return _portable.Chain(_projector(result, run, checkpoint["callbacks"]["Projection"]), model)


def checkpoint_of(folder: Path, run: Run) -> dict[str, Any]:
    """Without what only training needs, and with the state of the projection that the run was trained behind."""
    content = _loaded(folder / (run.checkpoint or "last.ckpt"))
    content = {key: value for key, value in content.items() if key not in _OF_TRAINING_ALONE}
    if (folder / PROJECTION_FILE).exists():
        content["callbacks"] = {"Projection": _loaded(folder / PROJECTION_FILE)}
    return content


def _loaded(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # a damaged file can fail in any way
        problem = f"does not load with `weights_only=True` ({type(error).__name__})" if path.exists() else "is gone"
        raise PMHError(f"{path} {problem}. Choose another arm, or run the study again in a new folder.") from None


def _projector(result: StudyResult, run: Run, state: dict[str, Any]) -> _portable.Projector:
    found = [estimate for _, estimate in from_plain(state["estimates"])]
    is_at_the_input = state.get("encoder") in (None, "", "backbone") and not result.settings["pmh"].get("inject")
    is_the_studys = run.arm not in result.settings["baselines"] and result.settings["nuisance"].startswith("Estimated(")
    if not (is_at_the_input and is_the_studys and len(found) == 1 and isinstance(found[0], Subspace)):
        raise CannotStandAlone("its projection is not of one subspace that was estimated at the model's input")
    directions = factor(found[0], torch.empty(1, *found[0].basis.shape[1:]))
    assert directions is not None
    return _portable.Projector(orthonormal(directions))


def _card_from_the_data(config: dict[str, Any], model: _portable.Stage, run_folder: Path) -> DataCard:
    """A study of version 0.1 kept no preprocessing, so it is worked out again, and must give the run's predictions."""
    options = {"safeguards": False, **config["data"]["init_args"]}
    data = pkgutil.resolve_name(config["data"]["class_path"])(**options)
    try:
        with warnings.catch_warnings(action="ignore", category=DataWarning), torch.no_grad():
            card = DataCard(**data.data_card(), network=config["model"]["class_path"])
            inputs = (data.on_after_batch_transfer(batch, 0)[0] for batch in data.predict_dataloader())
            classes = torch.cat([model(x).argmax(dim=1) for x in inputs])
    except (PMHError, RuntimeError) as error:
        raise CannotStandAlone(
            f"the study kept no preprocessing, and its data cannot be read again: {error}"
        ) from error
    kept = side_tensors(run_folder / "predictions.safetensors").get("classes")
    if kept is None or kept.shape != classes.shape or (kept == classes).float().mean() < _LEAST_AGREEMENT:
        raise CannotStandAlone("the study kept no preprocessing, and its data no longer gives the run's predictions")
    return card
