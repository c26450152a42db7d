"""The callback's other features on a sharded model, against the same callback on the whole model in one process."""

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from pmh_lightning import PMHCallback
from pmh_lightning.estimate import PGD, Estimated
from pmh_lightning.nuisance import SecondView
from tests.sharding.support import gathered, on_two_ranks, sharded_trainer
from tests.sharding.test_training import Model, assert_equal_to, by_hand, strategy_of, trained
from tests.support import EXACT, exact, fit, loader, rows, wobble

LAYERS = "network.backbone"


def joined():
    """Each batch holds those of both ranks."""
    return DataLoader(loader().dataset, 8, sampler=DistributedSampler(range(32), 1, 0))


def _with_unlabelled_samples():
    """Each rank draws half of the samples, and all are the same, so that the draw does not matter."""
    return exact(layers=LAYERS, unlabelled=DataLoader(TensorDataset(rows(seed=7)[0][:1].repeat(8, 1)), 4))


def _match(generation, with_unlabelled, with_view):
    assert_equal_to(with_unlabelled, trained(generation, Model(), _with_unlabelled_samples()))
    x, y = rows()
    trainer = sharded_trainer(strategy_of(generation), PMHCallback(SecondView(key=2), layers=LAYERS, **EXACT))
    trainer.fit(Model(), DataLoader(TensorDataset(x, y, wobble(x)), 4))
    assert_equal_to(with_view, trainer)


@pytest.mark.parametrize("generation", [2, 1])
def test_unlabelled_samples_and_a_second_view_train_a_sharded_model_as_a_whole_one(generation):
    with_unlabelled = fit(Model(), _with_unlabelled_samples(), data=joined()).state_dict()
    on_two_ranks(_match, generation, with_unlabelled, by_hand("mixed", LAYERS))


class Checkpointed(Model):
    def configure_model(self):
        for index in range(2):
            self.network.backbone[index] = checkpoint_wrapper(self.network.backbone[index])
        super().configure_model()


def _match_with_less_memory(expected, plain):
    assert_equal_to(expected, trained(2, Checkpointed(), exact(layers=LAYERS)))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    found = gathered(trained(2, Model("network", mp_policy=policy), exact(layers=LAYERS)))
    distances = [sum((found[name] - other[name]).square().sum() for name in found) for other in (expected, plain)]
    assert distances[0] < distances[1] / 10


def test_activation_checkpointing_and_mixed_precision_work_on_a_sharded_model():
    on_two_ranks(_match_with_less_memory, by_hand("mixed", LAYERS), fit(Model(), data=joined()).state_dict())


def _attacking():
    attack = PGD(0.5, 3, norm="l2", random_start=False)
    return PMHCallback(Estimated("attacks", rank=2, options={"attack": attack}), layers=LAYERS, seed=0)


def _match_estimate(expected):
    trained(2, Model(), callback := _attacking(), max_steps=1)
    basis = callback.estimate.basis.cpu()
    torch.testing.assert_close(basis.T @ basis, expected.T @ expected, atol=1e-3, rtol=0)


def test_attacks_on_a_sharded_model_give_the_whole_models_estimate():
    fit(Model(), callback := _attacking(), data=joined(), max_steps=1)
    on_two_ranks(_match_estimate, callback.estimate.basis)
