"""Draws the README's picture, docs/drift.png, from one seed of the task ``digits``."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from lightning import Trainer, seed_everything
from matplotlib.collections import LineCollection
from pmh_tasks.digits.data import DigitsData, digit_splits
from pmh_tasks.digits.model import DigitsMLP
from pmh_tasks.digits.shifts import estimated_illumination, illumination
from torch.nn import functional as F

from pmh_lightning import PMHCallback
from pmh_lightning.metrics.functional import drift

ARMS = {"erm": "Plain training", "augment": "Augmentation", "matched": "PMH"}
SHOWN = {3: "#0072b2", 4: "#d55e00", 7: "#009e73"}


def trained(arm, epochs):
    seed_everything(0, verbose=False)
    model, callback = DigitsMLP(), PMHCallback(estimated_illumination(), arm=arm)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = Trainer(max_epochs=epochs, accelerator="cpu", limit_val_batches=0, callbacks=[callback], **quiet)
    trainer.fit(model, DigitsData())
    return model.eval().requires_grad_(False)


def draw_inputs(axes, clean, relit, labels):
    firsts = [int((labels == digit).nonzero()[0]) for digit in SHOWN]
    strips = [
        torch.cat([F.pad(side[i, 0], [1] * 4, value=torch.nan) for i in firsts], dim=1) for side in (clean, relit)
    ]
    axes.imshow(torch.cat(strips), cmap="gray", vmin=-0.5, vmax=1.5)
    axes.set(title="A nuisance: uneven light", xticks=[], yticks=[4.5, 14.5], yticklabels=["clean ●", "relit ○"])
    axes.set_frame_on(False)
    axes.tick_params(length=0)


def draw_features(axes, model, clean, relit, labels):
    """In the plane through the three classes' mean features, on the same scale for every model."""
    before, after = (F.normalize(model.backbone(side)) for side in (clean, relit))
    means = torch.stack([before[labels == digit].mean(0) for digit in SHOWN])
    q, r = torch.linalg.qr((means[1:] - means[0]).T)
    paths = (torch.stack([before, after], dim=1) - means.mean(0)) @ (q * r.diagonal().sign())
    for digit, colour in SHOWN.items():
        own = paths[labels == digit][:15].numpy()
        axes.add_collection(LineCollection(own, colors=colour, linewidths=0.8, alpha=0.6))
        axes.scatter(*own[:, 1].T, s=14, facecolors="white", edgecolors=colour, linewidths=0.8, zorder=2)
        axes.scatter(*own[:, 0].T, s=12, color=colour, zorder=3)
    accuracy = (model(relit).argmax(1) == labels).float().mean()
    axes.set(xticks=[], yticks=[], xlabel=f"drift {drift(before, after):.2f}, accuracy {accuracy:.0%}", aspect=1)


def draw(path, epochs=30):
    clean, labels = digit_splits()[2].tensors
    relit = clean + illumination().sample(clean, torch.Generator().manual_seed(0))
    figure, (inputs, *panels) = plt.subplots(1, 4, figsize=(9.6, 2.3), layout="constrained")
    draw_inputs(inputs, clean, relit, labels)
    for axes, (arm, title) in zip(panels, ARMS.items(), strict=True):
        axes.sharex(panels[0])
        axes.sharey(panels[0])
        axes.set(title=title)
        draw_features(axes, trained(arm, epochs), clean, relit, labels)
    figure.savefig(path, dpi=100)
    return figure


if __name__ == "__main__":
    draw(Path(__file__).with_name("drift.png"))
