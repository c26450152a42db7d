"""Writes the stored files. Run it with the Python of a checkout of the commit that names their folder:

    python write.py 4ccee1c
    python write.py 1c2436e PROTEINS_FOLDER

Files that are committed are never written again: a new version adds a folder.
"""

import contextlib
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
    """Beside each study of one seed is its file after a second seed was added."""
    from pmh_lightning.cli import main

    for name, run in {"python": programs.python_study, "command": lambda *a: main(programs.study_command(*a))}.items():
        run(f"{name}_study", 1)
        shutil.copytree(f"{name}_study", "more")
        run("more", 2)
        shutil.copy("more/study.json", f"{name}_study_of_two_seeds.json")
        shutil.rmtree("more")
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


def write(commit, proteins=None):
    torch.set_num_threads(1)
    programs.subspace().save("subspace.safetensors")
    write_runs("matched", "signal", "paired")
    if commit == "1c2436e":
        programs.composed().save("composed.safetensors")
        write_runs("estimated", "dropout", "projection", "group_dro")
        write_adapters()
        write_diagnosis()
        write_studies(proteins)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write(*sys.argv[1:])
        # Pages are large, and are only ever written.
        shutil.copytree(".", Path(__file__).parent / sys.argv[1], ignore=shutil.ignore_patterns("*.html", "*.lock"))
