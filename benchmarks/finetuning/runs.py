"""Trains one network by one method, and scores it."""

import time
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer, seed_everything
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, RandomSampler, TensorDataset, default_collate

from benchmarks.finetuning.data import Case
from benchmarks.finetuning.networks import Network, Recipe
from benchmarks.finetuning.peers import PEERS
from pmh_lightning._trainers import QUIET
from pmh_lightning.callbacks import AdaptiveBatchNorm, PMHCallback, SelfTraining

#: From the deployment's sample to the callbacks of one of a study's arms.
ARMS: dict[str, Callable[[Tensor], list[Callback]]] = {
    "erm": lambda sample: [],
    "matched": lambda sample: [PMHCallback(unlabelled=sample)],
    "augment": lambda sample: [PMHCallback(unlabelled=sample, arm="augment")],
    "batch_norm": lambda sample: [AdaptiveBatchNorm(sample)],
    "self_training": lambda sample: [SelfTraining(sample)],
}
#: A study chooses by the arms' answers on the deployment's sample. So many of them are kept.
_ANSWERS_KEPT = 200
_CROP_MARGIN = 4


def trained(method: str, recipe: Recipe, case: Case, seed: int) -> tuple[Network, float]:
    """The network, and the seconds of this process's own time that its training took."""
    seed_everything(seed, verbose=False)
    network = PEERS[method](recipe, case) if method in PEERS else Network(recipe, case.classes)
    source = TensorDataset(*case.source)
    order = RandomSampler(source, num_samples=recipe.steps * recipe.batch_size)
    batches = DataLoader(source, recipe.batch_size, sampler=order, collate_fn=_cropped if recipe.crops else None)
    callbacks = ARMS[method](case.sample[0]) if method in ARMS else []
    options: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0, **QUIET}
    start = time.process_time()
    Trainer(max_epochs=1, devices=1, callbacks=callbacks, **options).fit(network, batches)
    return network.eval(), time.process_time() - start


def scores(network: Network, case: Case) -> dict[str, Any]:
    """The accuracy in per cent, and a digit for the class that it gives to each of some of the unlabelled samples."""
    is_right = _classes(network, case.scored[0]) == case.scored[1]
    some = torch.randperm(len(case.sample[0]), generator=torch.Generator().manual_seed(0))[:_ANSWERS_KEPT]
    return {
        "accuracy": round(100 * float((is_right * case.weights).sum() / case.weights.sum()), 2),
        "answers": "".join(map(str, _classes(network, case.sample[0][some]).tolist())),
    }


@torch.no_grad()
def _classes(network: Network, x: Tensor) -> Tensor:
    return torch.cat([network(part).argmax(dim=1) for part in x.split(64)])


def _cropped(items: list[Any]) -> list[Tensor]:
    """A batch with each image shifted by a few pixels, and mirrored half of the time."""
    x, y = default_collate(items)
    side, padded = x.shape[-1], F.pad(x, (_CROP_MARGIN,) * 4, mode="reflect")
    corners = torch.randint(2 * _CROP_MARGIN + 1, (len(x), 2)).tolist()
    x = torch.stack([image[:, a : a + side, b : b + side] for image, (a, b) in zip(padded, corners, strict=True)])
    return [torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x, x.flip(-1)), y]
