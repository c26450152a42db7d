"""Augmentations as users write them."""

import json
import random

import numpy as np
import pytest
import torch
from lightning.pytorch.cli import LightningCLI

from pmh_lightning import PMHCallback
from pmh_lightning.errors import PMHWarning
from pmh_lightning.nuisance import Transform
from tests.support import Net, assert_same_training, fit, weights

v2 = pytest.importorskip("torchvision.transforms.v2")

GENERATORS = {
    "numpy": (np.random.default_rng, lambda generator: generator.random()),
    "legacy numpy": (np.random.RandomState, lambda generator: generator.rand()),
    "python": (random.Random, lambda generator: generator.random()),
    "torch": (lambda seed: torch.Generator().manual_seed(seed), lambda generator: torch.rand((), generator=generator)),
}


class Offset:
    def __init__(self, generator, draw):
        self.generator, self.draw = generator, draw

    def __call__(self, x):
        return x + self.draw(self.generator)


@pytest.mark.parametrize("kind", GENERATORS)
def test_an_augmentations_own_generator_follows_the_callbacks_seed_and_is_left_as_it_was(kind):
    make, draw = GENERATORS[kind]

    def trained(own_seed, seed):
        steps = [Offset(make(own_seed), draw)]
        module = fit(Net(), PMHCallback(Transform(lambda x: steps[0](x)), seed=seed))
        assert draw(steps[0].generator) == draw(make(own_seed))
        return module

    assert_same_training(trained(1, seed=0), trained(2, seed=0), atol=0)
    assert not torch.equal(weights(trained(1, seed=0)), weights(trained(1, seed=1)))


def test_a_generator_that_cannot_be_seeded_is_named():
    with pytest.warns(PMHWarning, match="two results for one seed"):
        Transform(lambda x: x + np.random.default_rng().random()).check(torch.zeros(2, 3))


def test_a_transform_that_needs_bytes_can_be_previewed():
    pixels = torch.rand(2, 3, 16, 16)
    expected = v2.functional.jpeg((255 * pixels).round().byte(), 20) / 255
    torch.testing.assert_close(pixels + Transform(v2.JPEG(20)).sample(pixels), expected)


def test_a_config_lists_the_callback_with_torchvisions_transforms():
    def named(path, **arguments):
        return {"class_path": path, "init_args": arguments}

    steps = [named("torchvision.transforms.v2.RandomInvert", p=1), named("torchvision.transforms.v2.Grayscale")]
    nuisances = [
        named("pmh_lightning.nuisance.Transform", fn=fn)
        for fn in (steps[0], named("torchvision.transforms.v2.Compose", transforms=steps), "torch.sqrt")
    ]
    callbacks = [named("pmh_lightning.PMHCallback", nuisance=nuisance) for nuisance in nuisances]
    cli = LightningCLI(Net, run=False, args=["--trainer.logger=false", "--trainer.callbacks", json.dumps(callbacks)])
    x = torch.full((1, 1, 2, 2), 0.25)
    found = [(x + callback.nuisance.sample(x)).mean().item() for callback in cli.trainer.callbacks[:3]]
    assert found == [0.75, 0.75, 0.5]
