"""Which built-in task a config is, and where it departs from that task's recipe."""

import json
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from pmh_lightning.audit.claims import published
from pmh_lightning.cli.configs import authors_configs, built_in_configs
from pmh_lightning.study.running.identity import WITHOUT_EFFECT_ON_RESULTS, flattened

_SECTIONS = ("model", "data", "pmh", "study", "trainer", "start_from")
#: Where the data is and what it runs on are no part of a recipe.
_FREE = {
    *(f"trainer.{name}" for name in (*WITHOUT_EFFECT_ON_RESULTS, "devices", "num_nodes", "strategy", "precision")),
    *(f"data.{name}" for name in ("root", "download", "num_workers")),
    *(f"study.{name}" for name in ("margin", "drift_margin", "agreement", "folds")),
}


def recipe_of(parser: LightningArgumentParser, config: Namespace) -> dict[str, Any] | None:
    """A task is known by the classes of its model and its data, so a printed and edited config is known too.

    Of several configs with those classes, it is the one that differs least. The authors' recipe adds its ``name``.
    """
    given, recipes, authors = _values(parser, config), [], authors_configs()
    for task, path in built_in_configs().items():
        content = yaml.safe_load(Path(path).read_bytes())
        if all(
            content.get(part, {}).get("class_path") == given.get(f"{part}.class_path") for part in ("model", "data")
        ):
            claimed = published().tasks.get(task)
            baselines = ["--study.baselines", json.dumps(claimed.baselines)] if claimed and claimed.baselines else []
            overlays: dict[str, list[str]] = {"default": []}
            if task in authors:
                overlays["authors"] = ["--config", authors[task]]
            for name, overlay in overlays.items():
                full = _values(parser, parser.parse_args(["--config", path, *overlay, "--out", ".", *baselines]))
                keys = (_setting(key) for key in {**full, **given} if full.get(key) != given.get(key))
                changed = [key for key in dict.fromkeys(keys) if key not in _FREE]
                recipes.append({"task": task, "changed": changed} | ({"name": name} if overlay else {}))
    return min(recipes, key=lambda recipe: len(recipe["changed"]), default=None)


def _values(parser: LightningArgumentParser, config: Namespace) -> dict[str, Any]:
    content = yaml.safe_load(parser.dump(config, skip_none=False, skip_validation=True))
    return flattened({section: content[section] for section in _SECTIONS})


def _setting(key: str) -> str:
    """``model.init_args.width`` is ``model.width``, and all the keys of one baseline are one setting."""
    return ".".join(key.replace(".init_args", "").split(".")[: 3 if key.startswith("study.baselines") else 2])
