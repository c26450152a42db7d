"""The clean test scores of predictors that learn next to nothing. A model that does not beat them compares no arms."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from pmh_tasks.chestxray.pneumonia import PneumoniaData
from pmh_tasks.coco_pose.crops import PersonCrops
from pmh_tasks.coco_pose.data import CocoPoseData
from pmh_tasks.coco_pose.scores import PoseScores
from pmh_tasks.market1501.data import Market1501Data
from pmh_tasks.market1501.scores import Sightings, search_scores
from pmh_tasks.preference.rmb import RMBData
from pmh_tasks.qm9.data import QM9Data
from pmh_tasks.qm9.molecules import UNITS
from sklearn.linear_model import LinearRegression
from torch.utils.data import default_collate

from benchmarks.tasks.records import SIZES, TRIVIAL


def market1501(data: Path) -> tuple[str, float]:
    images = _loaded(Market1501Data(str(data / "market1501"), height=32, width=16)).test_set
    pixels, people, cameras, is_query, _ = default_collate(list(images))
    sightings = Sightings(pixels.flatten(1) - pixels.float().mean(dim=0).flatten(), people, cameras)
    scores = search_scores(sightings.select(is_query == 1), sightings.select(is_query == 0))
    return "the nearest image by its pixels", float(scores["rank1"])


def qm9(data: Path) -> tuple[str, float]:
    molecules = _loaded(QM9Data(str(data / "qm9")))
    every, train, test = molecules.test_set.dataset, molecules.train_set.indices, molecules.test_set.indices
    counts, energy = every.element_counts.numpy(), every.properties[:, list(UNITS).index("u0")].numpy()
    predicted = LinearRegression().fit(counts[train], energy[train]).predict(counts[test])
    return "a linear fit to the counts of the elements", float(np.abs(predicted - energy[test]).mean())


def coco_pose(data: Path) -> tuple[str, float]:
    crops = _loaded(CocoPoseData(str(data / "coco")))
    unturned = PersonCrops(crops.train_set.people, 256, 192)
    seen = default_collate([unturned[row] for row in range(len(unturned))])[1]
    median = seen.masked_fill(seen[..., 2:] == 0, torch.nan).nanmedian(dim=0).values
    rows = torch.as_tensor(crops.test_set.people.with_a_pose())
    scores = PoseScores(crops.test_set.people)
    return "the median pose", float(
        scores(rows, crops.test_set.in_image(rows, median.expand(len(rows), -1, -1)))["pck"]
    )


def chestxray_pneumonia(data: Path) -> tuple[str, float]:
    classes = _loaded(PneumoniaData(str(data / "pneumonia"))).test_set.columns[0]
    return "always pneumonia", float(classes.double().mean())


def reward_rmb(data: Path) -> tuple[str, float]:
    rows = yaml.safe_load(SIZES["reward_rmb"].read_bytes())["data"]["init_args"]["test_rows"]
    pairs = _loaded(RMBData(str(data / "reward_rmb"), test_rows=rows)).test_set
    return "the longer answer", float(np.mean([np.sign(len(p.chosen) - len(p.rejected)) + 1 for p in pairs]) / 2)


def _loaded(datamodule: Any) -> Any:
    datamodule.setup("fit")
    return datamodule


PREDICTORS: list[Callable[[Path], tuple[str, float]]] = [market1501, qm9, coco_pose, chestxray_pneumonia, reward_rmb]

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.tasks.trivial", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds a folder for each data set")
    parser.add_argument("--results", type=Path, default=TRIVIAL, help="by default, the published results")
    options = parser.parse_args()
    scores = {predictor.__name__: predictor(options.data) for predictor in PREDICTORS}
    options.results.write_text(json.dumps(scores) + "\n")
    print(scores)
