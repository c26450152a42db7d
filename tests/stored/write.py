"""Writes the stored files. Run it with the Python of a checkout of the commit that names their folder:

    python write.py 4ccee1c
    python write.py 1c2436e PROTEINS_FOLDER
    python write.py 2779856 PROTEINS_FOLDER

Files that are committed are never written again: a new version adds a folder.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import lightning as L
import programs
import torch
from safetensors.torch import save_file


class SavingHalfway(L.Callback):
    def __init__(self, path):
        self.path = path

    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch == 0:
            trainer.save_checkpoint(self.path)


def write_runs(*runs):
    for run in runs:
        save_file(programs.train(run, SavingHalfway(f"runs/{run}.ckpt")), f"runs/{run}.safetensors")


def write_studies(proteins):
    from pmh_lightning.cli import main

    programs.python_study("python_study", 1)
    main(programs.study_command("command_study", 1))
    Path("data").symlink_to(proteins)
    small = "--arms erm matched --seeds 2 --trainer.max_epochs 1"
    main(f"study proteins --data.root data --out proteins {small}".split())
    Path("audit/proteins").mkdir(parents=True)
    shutil.copy("proteins/study.json", "audit/proteins")
    main(["audit", "audit"])
    Path("data").unlink()
    shutil.rmtree("proteins")


def write_diagnosis():
    from pmh_lightning.diagnosis import diagnose

    checkpoints = ["runs/matched.ckpt", "runs/signal.ckpt"]
    options = {"noise": [0.1, 0.5], "radii": [0.1], "layers": "backbone", "trainer": {"accelerator": "cpu"}}
    diagnose(programs.Model(), programs.loader(2), checkpoints=checkpoints, out="diagnosis", **options)


def write_adapters():
    from pmh_lightning import adapters

    splits, settings = [programs.features(seed) for seed in range(3)], adapters.Settings(hidden=4, epochs=3)
    adapter = adapters.fit(splits[0], settings=settings)
    adapter.save("adapter.safetensors")
    save_file({"output": adapter(programs.normal(6, 4, 5)).detach()}, "adapter_output.safetensors")
    adapters.compare(*splits, methods=["linear", "markov_wasserstein"], seeds=2, settings=settings).save(
        "adapters.json"
    )
    programs.cached_features("cache", programs.frozen_encoder())


def write_table_study():
    """Its exports, with what they predicted, and a checkpoint of `pmh fit`, which holds the DataModule's state."""
    from pmh_lightning.cli import main

    programs.write_tables()
    main(programs.table_study_command("table_study"))
    main(["report", "table_study", "--tables", "markdown"])
    for name, options in {"recommended": ["--onnx"], "projection": ["--arm", "projection"]}.items():
        main(["export", "table_study", "--out", f"{name}_export", *options])
        main(["predict", f"{name}_export", "deployment.csv", "--out", f"{name}_predictions.csv"])
    main(["fit", *programs.TABLES, "--trainer.default_root_dir", "fitted"])
    next(Path("fitted").rglob("*.ckpt")).rename("tables.ckpt")
    main(["predict", *programs.TABLES, "--ckpt_path", "tables.ckpt", "--trainer.default_root_dir", "fitted"])
    Path("tables_predictions.json").write_text(json.dumps(torch.cat(torch.load("fitted/predictions.pt")).tolist()))
    shutil.rmtree("fitted")


def write_image_export():
    from pmh_lightning.cli import main

    programs.write_images()
    network = {"architecture": "test_resnet", "model_args": {"channels": [4, 4, 4, 4], "stem_width": 4}}
    network["pretrained_cfg"] = {"mean": [0.5] * 3, "std": [0.5] * 3, "input_size": [3, 8, 8]}
    Path("network").mkdir()
    Path("network/config.json").write_text(json.dumps(network))
    small = "--model.network local-dir:network --model.pretrained false --data.size 8 --trainer.max_epochs 2"
    main(
        f"study folders --data.source photos --data.deployment field --out images --seeds 1 --arms erm {small}".split()
    )
    main(["export", "images", "--out", "image_export"])
    main(["predict", "image_export", "field", "--out", "image_predictions.csv"])
    Path("image_export/weights.ckpt").unlink()
    for folder in ("photos", "field", "network", "images"):
        shutil.rmtree(folder)


def write_export_of_an_earlier_study():
    """Its config names a function that only this version has."""
    from pmh_lightning.cli import main

    study = Path(__file__).with_name("1c2436e") / "command_study"
    main(["export", str(study), "--out", "export_of_an_earlier_study", "--arm", "matched"])


def write(commit, proteins=None):
    torch.set_num_threads(1)
    programs.subspace().save("subspace.safetensors")
    write_runs("matched", "signal", "paired")
    if commit != "4ccee1c":
        programs.composed().save("composed.safetensors")
        write_runs("estimated", "dropout", "projection", "group_dro")
        write_studies(proteins)
    if commit == "1c2436e":
        write_adapters()
        write_diagnosis()
    if commit == "2779856":
        write_table_study()
        write_image_export()
        write_export_of_an_earlier_study()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write(*sys.argv[1:])
        # Pages are large, and are only ever written.
        shutil.copytree(".", Path(__file__).parent / sys.argv[1], ignore=shutil.ignore_patterns("*.html", "*.lock"))
