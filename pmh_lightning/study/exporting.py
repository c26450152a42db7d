"""The winning arm's weights, and the config that trains and runs it."""

import copy
from pathlib import Path
from typing import Any

import torch
import yaml

from pmh_lightning._core.stored import made
from pmh_lightning._core.trainers import as_callbacks
from pmh_lightning.errors import PMHError, require_choice
from pmh_lightning.nuisance.controls import ARMS
from pmh_lightning.study.result import PROJECTION_FILE, Job, Run, StudyResult
from pmh_lightning.study.running.arms import SIZES
from pmh_lightning.study.showing import summary
from pmh_lightning.study.tuning import Rule, Trial, Values

_OF_TRAINING_ALONE = ("optimizer_states", "lr_schedulers", "callbacks")
_PROJECTION = "pmh_lightning.callbacks.Projection"


def export(folder: str | Path, out: str | Path, arm: str | None = None) -> Run:
    """Write ``weights.ckpt`` and ``config.yaml`` of a study's best run, and return that run.

    The arm and its seed are chosen by the shifted score on validation data, within the search's limit on the clean
    score if there was one. A study from Python has no config, so it gets a ``settings.yaml`` to read instead.

    Args:
        folder: The study's.
        out: A folder for the two files.
        arm: This one, and not the best.
    """
    folder, out = Path(folder).expanduser(), Path(out).expanduser()
    result = StudyResult.load(folder)
    run = _best_run(result, _best_arm(result, result.clean_limit) if arm is None else arm)
    values = result.chosen(run.arm)
    if result.config is None:
        name, content = "settings.yaml", {"arm": run.arm, "seed": run.seed, "chosen": values, **result.settings}
    else:
        name, content = "config.yaml", _config_of(result.config, run, values)
    if taken := [path for path in (out / "weights.ckpt", out / name) if path.exists()]:
        raise PMHError(f"out: {taken[0]} exists already. Choose another folder, or remove it.")
    checkpoint = _checkpoint(Job(run.arm, run.seed).folder_in(folder), run)
    torch.save(checkpoint, made(out) / "weights.ckpt")
    (out / name).write_text(yaml.safe_dump(content, sort_keys=False, allow_unicode=True), encoding="utf-8")
    how = "as asked" if arm else f"the best by the {summary.shifted_in_a_word(result)} score on validation data"
    print(f"{run.arm} ({summary.in_words(values)}), seed {run.seed}: {how}.")
    if arm is None and (unlimited := _best_arm(result, None)) != run.arm:
        print(
            f"{unlimited} scores better there, but loses more than {result.clean_limit:g} of the clean score, which "
            f"was the search's limit. To take it all the same, give --arm {unlimited}."
        )
    if "callbacks" in checkpoint:
        print("These weights work only behind their Projection callback, whose state the checkpoint holds.")
    print(f"Wrote {out / 'weights.ckpt'} and {out / name}")
    return run


def _best_arm(result: StudyResult, clean_limit: float | None) -> str:
    clean, shifted = result.means("val/clean"), result.means("val/shifted")
    arms = [Trial(arm, {}, c.mean, s.mean) for arm in result.arms if (c := clean[arm]) and (s := shifted[arm])]
    plain = next((trial.clean for trial in arms if trial.arm == "erm"), result._rule.reference)
    if (best := Rule(result.higher_is_better, plain, clean_limit).best(arms)) is None:
        raise PMHError(
            "arm: this study has no scores on validation data, and the test data must not choose a model. "
            f"Name one of {', '.join(result.arms) or 'its arms, once it has a finished run'}."
        )
    return best.arm


def _best_run(result: StudyResult, arm: str) -> Run:
    """Without validation scores, the first."""
    require_choice("arm", arm, result.arms)
    if not (runs := [run for run in result.runs if run.arm == arm and not run.diverged]):
        raise PMHError(f"arm: every run of {arm} diverged. Name another.")
    trials = [Trial(arm, {"seed": run.seed}, *map(run.metrics.get, ("val/clean", "val/shifted"))) for run in runs]  # type: ignore[arg-type]
    best = Rule(result.higher_is_better, None, None).best(trials)
    return runs[trials.index(best) if best else 0]


def _checkpoint(folder: Path, run: Run) -> dict[str, Any]:
    path = folder / (run.checkpoint or "last.ckpt")
    try:
        content = torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # a damaged file can fail in any way
        problem = f"does not load with weights_only=True ({type(error).__name__})" if path.exists() else "is gone"
        raise PMHError(f"{path} {problem}. Name another arm, or run the study again in a new folder.") from None
    content = {key: value for key, value in content.items() if key not in _OF_TRAINING_ALONE}
    if (folder / PROJECTION_FILE).exists():
        content["callbacks"] = {"Projection": torch.load(folder / PROJECTION_FILE, "cpu", weights_only=True)}
    return content


def _config_of(of_study: dict[str, Any], run: Run, values: Values) -> dict[str, Any]:
    config = copy.deepcopy(of_study)
    config["seed_everything"] = run.seed
    pmh, baselines = config["pmh"]["init_args"], config["study"]["baselines"] or {}
    config["study"] |= {"tune": None, "baselines": None}
    if run.arm in ARMS:
        own = pmh
        own["arm"] = run.arm
    else:
        unnamed = {"nuisance": pmh["nuisance"], "encoder": None, "inject": None}
        callback = baselines.get(run.arm) or {"class_path": _PROJECTION, "init_args": unnamed}
        own = callback["init_args"]
        own |= {name: pmh[name] for name in ("encoder", "layers", "inject") if own.get(name, True) is None}
        config["trainer"]["callbacks"] = [*as_callbacks(config["trainer"]["callbacks"]), callback]
    if sizes := {name: values[name] for name in SIZES if name in values}:
        arguments = {"nuisance": own["nuisance"], **sizes}
        own["nuisance"] = {"class_path": "pmh_lightning.estimate.resized", "init_args": arguments}
    own |= {name: value for name, value in values.items() if name not in SIZES}
    return config if run.arm in ARMS and run.arm != "erm" else config | {"pmh": None}
