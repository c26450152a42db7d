"""A study's model as files: one that stands alone, and a network's weights with the config that trains it."""

import copy
import io
from pathlib import Path
from typing import Any

import torch
import yaml

from pmh_lightning._storage.files import made, write_together
from pmh_lightning._trainers import as_callbacks
from pmh_lightning.arms.arm import callback_arguments
from pmh_lightning.domains.card import DataCard
from pmh_lightning.domains.limits import FEWEST_ROWS_BEHIND_A_NUMBER
from pmh_lightning.errors import PMHError, listed, require_choice
from pmh_lightning.nuisance import Subspace
from pmh_lightning.nuisance.files import from_plain
from pmh_lightning.study.judging.recommendation import best_by_validation, best_seed
from pmh_lightning.study.result import PROJECTION_FILE, Job, Run, StudyResult
from pmh_lightning.study.showing import summary

_OF_TRAINING_ALONE = ("optimizer_states", "lr_schedulers", "callbacks")


def export(folder: str | Path, out: str | Path, arm: str | None = None, *, onnx: bool = False) -> Run:
    """Write the model that a study recommends to a folder.

    The model of a study of two tables or two folders of images stands alone, as ``model.json`` and
    ``model.safetensors``, for ``load_model`` and ``pmh predict``. A network is written as ``weights.ckpt`` and
    ``config.yaml``, from which it can be trained again. A study from Python has no config, so it gets a
    ``settings.yaml`` to read. No file holds a sample of your data, or the path to one from outside the working folder.

    Args:
        folder: The folder of the finished study.
        out: The folder to write the files into. None of them may be there yet.
        arm: The arm to take the model from. By default it is the recommended one.
        onnx: Whether to write the model as ``model.onnx`` too. Only a model that stands alone can be.

    Returns:
        The run that the model comes from.

    Raises:
        PMHError: If nothing can choose an arm, if the run's files are damaged, or if ``out`` is taken or has no room.

    Example:
        >>> run = export("runs/mine", "model")  # doctest: +SKIP
    """
    folder, out = Path(folder).expanduser(), Path(out).expanduser()
    result = StudyResult.load(folder)
    run = _recommended_run(result) if arm is None else _best_run(result, arm)
    how = "This is the arm that was asked for." if arm or not result.recommendation else result.recommendation.reason
    which = "" if run.model else f" ({summary.in_words(result.chosen(run.arm))}), seed {run.seed}"
    said = [f"{run.arm}{which}. {how}"]
    unlimited = best_by_validation(result, None)
    if arm is None and result.clean_limit is not None and not result.is_simulated and unlimited != run.arm:
        said.append(
            f"{unlimited} scores better there, but loses more than {result.clean_limit:g} of the clean score, which "
            f"was the search's limit. To take it all the same, give `--arm {unlimited}`."
        )
    own = Job(run.arm, run.seed).folder_in(folder)
    checkpoint = None if run.model else _checkpoint_of(own, run)
    files = _standalone_files(result, folder, run, checkpoint, onnx, said)
    data = " NEW_DATA" if files else ""
    if checkpoint is not None:
        if not files and "callbacks" in checkpoint:
            said.append("These weights work only behind their Projection callback, whose state the checkpoint holds.")
        files |= _network_files(result, run, checkpoint, said)
    for name in sorted(files, reverse=True):
        if (out / name).exists():
            raise PMHError(f"`out`: {out / name} exists already. Choose another folder, or remove it.")
    write_together({made(out) / name: content for name, content in files.items()})
    said.append(f"Wrote {', '.join(files)} in {out}")
    if data or result.config is not None:
        said.append(f"Next: pmh predict {out}{data} --out predictions.csv")
    print("\n".join(said))
    return run


def _standalone_files(
    result: StudyResult, folder: Path, run: Run, checkpoint: dict[str, Any] | None, onnx: bool, said: list[str]
) -> dict[str, bytes]:
    """Empty if the model cannot stand alone. Unless that is plain from the task, the reason is added to ``said``."""
    card = DataCard.load(folder)
    if card is None:
        if checkpoint is None:
            raise PMHError(f"{folder} lacks its description of the data. Run the study's command again to write it.")
        if onnx:
            raise PMHError(
                "`onnx`: only a study of two tables or two folders can be exported as an ONNX graph. Use your module's "
                "`to_onnx`."
            )
        return {}
    from pmh_lightning.serving import standalone  # it needs the extras that only these studies do

    if checkpoint is None:
        model = standalone.stored_model(Job(run.arm, run.seed).folder_in(folder) / str(run.model), said)
    else:
        projected_out = _projected_out(result, run, checkpoint)
        reason = None if card.has_own_network else "its network is not that of the task `tables` or `folders`"
        if "callbacks" in checkpoint and projected_out is None:
            reason = "its projection is not of one subspace that was estimated at the model's input"
        if reason and onnx:
            raise PMHError(f"`onnx`: this model cannot stand alone, as {reason}. Leave `--onnx` out.")
        if reason:
            said.append(f"This model cannot stand alone, as {reason}. It runs from its config and its weights.")
            return {}
        model = standalone.frozen_network(card, checkpoint, projected_out)
    about = {"arm": run.arm, "seed": run.seed, "chosen": result.chosen(run.arm), "versions": result.versions}
    return standalone.files_of(model, card, about, onnx=onnx)


def _projected_out(result: StudyResult, run: Run, checkpoint: dict[str, Any]) -> Subspace | None:
    """What the network was trained behind, if that is one subspace at its input."""
    state, method = checkpoint.get("callbacks", {}).get("Projection"), result.settings["estimated_from"]
    if state is None or method is None or run.arm in result.settings["baselines"]:
        return None
    found = [estimate for _, estimate in from_plain(state["estimates"])]
    if len(found) != 1 or not isinstance(found[0], Subspace):
        return None
    evidence, rank = found[0].evidence, len(found[0].basis)
    if method != "pairs" and evidence is not None and evidence.samples < FEWEST_ROWS_BEHIND_A_NUMBER * rank:
        raise PMHError(
            f"`arm`: the {rank} directions of {run.arm} come from only {evidence.samples} samples, and would "
            "show them. Choose another arm, or run a study with more samples."
        )
    is_at_the_input = state.get("encoder") in (None, "", "backbone") and not result.settings["pmh"].get("inject")
    return found[0] if is_at_the_input else None


def _checkpoint_of(folder: Path, run: Run) -> dict[str, Any]:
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


def _network_files(result: StudyResult, run: Run, checkpoint: dict[str, Any], said: list[str]) -> dict[str, bytes]:
    if result.config is None:
        name, content = "settings.yaml", {"arm": run.arm, "seed": run.seed, "chosen": result.chosen(run.arm)}
        content |= result.settings
    else:
        name, content = "config.yaml", _config_of(result, run)
    cut: list[str] = []
    text = yaml.safe_dump(_without_paths(content, cut), sort_keys=False, allow_unicode=True)
    if cut:
        said.append(f"{name} gives {listed(cut)} without their folders. To train or test again, pass their paths.")
    for key in ("hyper_parameters", "datamodule_hyper_parameters"):
        if key in checkpoint:
            checkpoint = checkpoint | {key: _without_paths(dict(checkpoint[key]), [])}
    weights = io.BytesIO()
    torch.save(checkpoint, weights)
    return {"weights.ckpt": weights.getvalue(), name: text.encode()}


def _without_paths(value: Any, cut: list[str]) -> Any:
    """An absolute path becomes one from the working folder, or else its last name, which is added to ``cut``."""
    if isinstance(value, dict):
        return {key: _without_paths(item, cut) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_paths(item, cut) for item in value]
    if not isinstance(value, str) or not Path(value).is_absolute() or not Path(value).name:
        return value
    if Path(value).is_relative_to(Path.cwd()):
        return Path(value).relative_to(Path.cwd()).as_posix()
    cut.append(Path(value).name)
    return Path(value).name


def _recommended_run(result: StudyResult) -> Run:
    recommendation = result.recommendation
    if recommendation is None:
        raise PMHError(
            "`arm`: this study has no scores on validation data, and the test data must not choose a model. Pass one "
            f"of these as `arm`: {', '.join(result.arms) or 'its arms, once it has a finished run'}."
        )
    return _best_run(result, recommendation.arm)


def _best_run(result: StudyResult, arm: str) -> Run:
    require_choice("arm", arm, result.arms)
    runs = {run.seed: run for run in result.runs if run.arm == arm and not run.diverged}
    if not runs:
        raise PMHError(f"`arm`: every run of {arm} diverged. Choose another arm.")
    return runs[best_seed(result, arm)]


def _config_of(result: StudyResult, run: Run) -> dict[str, Any]:
    """The study's config, changed so that ``pmh fit`` trains this run."""
    assert result.config is not None
    config = copy.deepcopy(result.config)
    config["seed_everything"] = run.seed
    if result.folds:
        config["data"]["init_args"]["fold"] = run.seed % result.folds
    entry = result._record(run.arm).callback or config["study"]["baselines"][run.arm]
    config["study"] |= {"tune": None, "baselines": None}
    is_pmh, shared = "pmh" in entry, config["pmh"]["init_args"]
    own = entry["pmh"] if is_pmh else entry["init_args"]
    arguments = callback_arguments(own, shared, result.chosen(run.arm), _resized_entry, is_pmh=is_pmh)
    if is_pmh:
        return config | {"pmh": None if run.arm == "erm" else config["pmh"] | {"init_args": arguments}}
    config["trainer"]["callbacks"] = [*as_callbacks(config["trainer"]["callbacks"]), entry | {"init_args": arguments}]
    return config | {"pmh": None}


def _resized_entry(**arguments: Any) -> dict[str, Any]:
    return {"class_path": "pmh_lightning.estimate.resized", "init_args": arguments}
