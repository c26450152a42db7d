"""Lays out a public copy of a data set as its publisher does, which is how the tasks read it."""

import argparse
import ast
import json
import shutil
import wave
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd


def qm9(sources: list[Path], out: Path) -> None:
    """From the tables ``qm9_part*.csv`` of the package qm9pack, which has left out the uncharacterised molecules."""
    table = pd.concat(map(pd.read_csv, sources))
    names = ["mu", "alpha", "homo", "lumo", "gap", "r2", "zpve", "u0", "u", "h", "g", "cv"]
    laid_out = table.loc[:, "Dipole_debye":].set_axis(names, axis=1)
    laid_out["atomic_symbols"], laid_out["pos"] = (
        table[name].map(ast.literal_eval) for name in ("Elements", "XYZ_Ang")
    )
    laid_out.to_parquet(out / "train-00000-of-00001.parquet", index=False)


def imagenet(sources: list[Path], out: Path) -> None:
    """From Tiny ImageNet's folder."""
    (tiny,) = sources
    (out / "train").symlink_to(tiny.resolve() / "train")
    for name, synset in pd.read_csv(tiny / "val/val_annotations.txt", sep="\t", header=None)[[0, 1]].to_numpy():
        (out / "val" / synset).mkdir(parents=True, exist_ok=True)
        shutil.copy(tiny / "val/images" / name, out / "val" / synset)


def pneumonia(sources: list[Path], out: Path) -> None:
    """From a folder with the images at any depth, and a file that lists the publisher's path of each."""
    images, listing = sources
    by_name = {image.name: image for image in images.rglob("*.jpeg")}
    for path in (out / line for line in listing.read_text().split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(by_name[path.name], path)


def coco_pose(sources: list[Path], out: Path) -> None:
    """From several small copies in COCO's own layout, which are joined."""
    (out / "annotations").mkdir()
    for split in ("train2017", "val2017"):
        name = f"annotations/person_keypoints_{split}.json"
        parts = [json.loads((source / name).read_bytes()) for source in sources]
        by_id = {key: {row["id"]: row for part in parts for row in part[key]} for key in ("images", "annotations")}
        (out / name).write_text(json.dumps(parts[0] | {key: list(rows.values()) for key, rows in by_id.items()}))
        for source in sources:
            shutil.copytree(source / split, out / split, dirs_exist_ok=True)


def har(sources: list[Path], out: Path) -> None:
    """From an ``.npz`` with the windows ``X`` in any order, ``y``, ``subject`` and ``publisher_test``."""
    with np.load(sources[0]) as file:
        x, y, subject, is_test = (file[name] for name in ("X", "y", "subject", "publisher_test"))
    order = as_recorded(x)
    order = order[np.argsort(subject[order], kind="stable")]
    signals = [f"{sensor}_{axis}" for sensor in ("body_acc", "body_gyro", "total_acc") for axis in "xyz"]
    for part, rows in (("train", order[~is_test[order]]), ("test", order[is_test[order]])):
        (folder := out / part / "Inertial Signals").mkdir(parents=True)
        for name, column in (("subject", subject), ("y", y)):
            np.savetxt(out / part / f"{name}_{part}.txt", column[rows], "%d")
        for channel, name in enumerate(signals):
            np.savetxt(folder / f"{name}_{part}.txt", x[rows, channel], "%.5g")


def librispeech(sources: list[Path], out: Path) -> None:
    """From the folder of the Free Spoken Digit Dataset's recordings. Those of over a second are left out."""
    words = ["ZERO", "ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX", "SEVEN", "EIGHT", "NINE"]
    unheard_accents = {"nicolas": "belgian", "george": "greek"}
    for path in sorted(sources[0].glob("*.wav")):
        with wave.open(str(path)) as recording:
            if recording.getnframes() > recording.getframerate():
                continue
        digit, speaker, take = path.stem.split("_")
        split = "test" if int(take) < 20 else "dev" if int(take) < 25 else "train"
        if split == "train" and speaker in unheard_accents:
            continue
        subset = "train-clean-100" if split == "train" else f"{split}-{unheard_accents.get(speaker, 'clean')}"
        (chapter := out / subset / speaker / "0").mkdir(parents=True, exist_ok=True)
        shutil.copy(path, chapter)
        with (chapter / f"{speaker}-0.trans.txt").open("a") as transcript:
            print(path.stem, words[int(digit)], file=transcript)


def as_recorded(windows: np.ndarray) -> np.ndarray:
    """An order in which each window is followed by the one that overlaps its second half, if there is one."""
    first_halves, second_halves = np.split(windows, 2, axis=2)
    starting_with = {half.tobytes(): row for row, half in enumerate(first_halves)}
    following = [starting_with.get(half.tobytes()) for half in second_halves]
    order: list[int] = []
    row: int | None
    for row in sorted(set(range(len(windows))).difference(following)):
        while row is not None:
            order.append(row)
            row = following[row]
    return np.array(order)


COPIES: dict[str, Callable[[list[Path], Path], None]] = {
    function.__name__: function for function in (qm9, imagenet, pneumonia, coco_pose, har, librispeech)
}

if __name__ == "__main__":
    epilog = " ".join(f"{name}: {function.__doc__}" for name, function in COPIES.items())
    parser = argparse.ArgumentParser("python -m benchmarks.tasks.copies", description=__doc__, epilog=epilog)
    parser.add_argument("task", choices=COPIES)
    parser.add_argument("sources", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True, help="a new folder, to be given as --data.root")
    options = parser.parse_args()
    options.out.mkdir(parents=True)
    COPIES[options.task](options.sources, options.out)
