"""A study's model as files: one that stands alone, and a network's weights with the config that trains it."""

import copy
import io
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import yaml

from pmh_lightning._storage.files import made, write_together
from pmh_lightning._trainers import as_callbacks
from pmh_lightning.errors import PMHError, require_choice
from pmh_lightning.nuisance.controls import ARMS
from pmh_lightning.study.judging.recommendation import best_by_validation, best_seed
from pmh_lightning.study.result import PROJECTION_FILE, Job, Run, StudyResult
from pmh_lightning.study.running.arms import AUGMENT_FULL, SIZES
from pmh_lightning.study.showing import summary
from pmh_lightning.study.standalone import CannotStandAlone, card_and_model, checkpoint_of
from pmh_lightning.study.tuning import Values

_PROJECTION = "pmh_lightning.callbacks.Projection"
_RANKS_AT_GAPS = "pmh_lightning.estimate.resizing.with_ranks_at_gaps"


def export(folder: str | Path, out: str | Path, arm: str | None = None, *, onnx: bool = False) -> Run:
    """Write the model that a study recommends to a folder.

    The model of a study of two tables or two folders of images stands alone, as ``model.json`` and
    ``model.safetensors``, for ``load_model`` and ``pmh predict``. The best network is also written as ``weights.ckpt``
    and ``config.yaml``, from which it can be trained again. A study from Python has no config, so it gets a
    ``settings.yaml`` to read.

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
    is_limited = arm is None and result.clean_limit is not None and not result.is_simulated
    if is_limited and (unlimited := best_by_validation(result, None)) != run.arm:
        said.append(
            f"{unlimited} scores better there, but loses more than {result.clean_limit:g} of the clean score, which "
            f"was the search's limit. To take it all the same, give `--arm {unlimited}`."
        )
    files = _standalone_files(result, folder, run, onnx, said)
    stands_alone = bool(files)
    if (network := run if not run.model else None if arm else _best_network(result)) is not None:
        files |= _network_files(result, folder, network)
        said += [f"weights.ckpt and config.yaml are of the best network, {network.arm}."] * (network is not run)
    if taken := [out / name for name in sorted(files, reverse=True) if (out / name).exists()]:
        raise PMHError(f"`out`: {taken[0]} exists already. Choose another folder, or remove it.")
    write_together({made(out) / name: content for name, content in files.items()})
    if not stands_alone and (Job(run.arm, run.seed).folder_in(folder) / PROJECTION_FILE).exists():
        said.append("These weights work only behind their Projection callback, whose state the checkpoint holds.")
    said.append(f"Wrote {', '.join(files)} in {out}")
    print("\n".join(said + [f"Next: pmh predict {out} NEW_DATA --out predictions.csv"] * stands_alone))
    return run


def _standalone_files(result: StudyResult, folder: Path, run: Run, onnx: bool, said: list[str]) -> dict[str, bytes]:
    """Empty if the model cannot stand alone. Unless that is plain from the task, the reason is added to ``said``."""
    try:
        found = card_and_model(result, folder, run)
    except CannotStandAlone as reason:
        if onnx:
            raise PMHError(f"`onnx`: this model cannot stand alone, as {reason}. Leave `--onnx` out.") from None
        said.append(f"This model cannot stand alone, as {reason}. Run it from its config and its weights.")
        return {}
    if found is None and onnx:
        raise PMHError(
            "`onnx`: only a study of two tables or two folders can be exported as an ONNX graph. Use your module's "
            "`to_onnx`."
        )
    if found is None:
        return {}
    # Imported here, since only these studies need the extras that they do.
    from pmh_lightning.serving import Predictor

    card, model = found
    about = {"arm": run.arm, "seed": run.seed, "chosen": result.chosen(run.arm), "versions": result.versions}
    predictor = Predictor(model, card.inputs, card.classes, about)
    if not onnx:
        return predictor._files()
    from pmh_lightning.serving.onnx_graph import ONNX_FILE, graph_of

    return predictor._files() | {ONNX_FILE: graph_of(predictor)}


def _network_files(result: StudyResult, folder: Path, run: Run) -> dict[str, bytes]:
    values = result.chosen(run.arm)
    if result.config is None:
        name, content = "settings.yaml", {"arm": run.arm, "seed": run.seed, "chosen": values, **result.settings}
    else:
        name, content = "config.yaml", _config_of(_as_trained(result), result.rivals, run, values)
    torch.save(checkpoint_of(Job(run.arm, run.seed).folder_in(folder), run), weights := io.BytesIO())
    text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
    return {"weights.ckpt": weights.getvalue(), name: text.encode()}


def _recommended_run(result: StudyResult) -> Run:
    if (recommendation := result.recommendation) is None:
        raise PMHError(
            "`arm`: this study has no scores on validation data, and the test data must not choose a model. Pass one "
            f"of these as `arm`: {', '.join(result.arms) or 'its arms, once it has a finished run'}."
        )
    return _best_run(result, recommendation.arm)


def _best_network(result: StudyResult) -> Run | None:
    """Scripts that run an export's checkpoint expect one, whichever model is recommended."""
    found = replace(result, runs=[run for run in result.runs if not run.model]).recommendation
    return None if found is None else _best_run(result, found.arm)


def _best_run(result: StudyResult, arm: str) -> Run:
    require_choice("arm", arm, result.arms)
    if not (runs := {run.seed: run for run in result.runs if run.arm == arm and not run.diverged}):
        raise PMHError(f"`arm`: every run of {arm} diverged. Choose another arm.")
    return runs[best_seed(result, arm)]


def _as_trained(result: StudyResult) -> dict[str, Any]:
    """A copy of the study's config. For a study that version 0.1 began, it spells out that version's defaults."""
    assert result.config is not None
    config = copy.deepcopy(result.config)
    if result.edition == 1:
        pmh = config["pmh"]["init_args"]
        pmh["unit"] = pmh.get("unit") or "rows"
        pmh["nuisance"] = {"class_path": _RANKS_AT_GAPS, "init_args": {"nuisance": pmh["nuisance"]}}
    return config


def _config_of(config: dict[str, Any], rivals: dict[str, Any], run: Run, values: Values) -> dict[str, Any]:
    config["seed_everything"] = run.seed
    if folds := config["study"].get("folds"):
        config["data"]["init_args"]["fold"] = run.seed % folds
    pmh, baselines = config["pmh"]["init_args"], config["study"]["baselines"] or {}
    config["study"] |= {"tune": None, "baselines": None}
    arm = run.arm
    if arm == AUGMENT_FULL and arm not in baselines:
        arm, values = "augment", values | {"fraction": 1.0}
    if arm in ARMS:
        own = pmh
        own["arm"] = arm
    else:
        unnamed = {"nuisance": pmh["nuisance"], "encoder": None, "inject": None}
        callback = (copy.deepcopy(rivals) | baselines).get(arm) or {"class_path": _PROJECTION, "init_args": unnamed}
        own = callback["init_args"]
        own |= {name: pmh[name] for name in ("encoder", "layers", "inject") if own.get(name, True) is None}
        config["trainer"]["callbacks"] = [*as_callbacks(config["trainer"]["callbacks"]), callback]
    if sizes := {name: values[name] for name in SIZES if name in values}:
        arguments = {"nuisance": own["nuisance"], **sizes}
        own["nuisance"] = {"class_path": "pmh_lightning.estimate.resized", "init_args": arguments}
    own |= {name: value for name, value in values.items() if name not in SIZES}
    return config if arm in ARMS and arm != "erm" else config | {"pmh": None}
