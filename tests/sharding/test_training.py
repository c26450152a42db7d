"""The oracle is one process that holds the whole model, takes both ranks' batches, and has the penalty written out."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from pmh_lightning import GeometryMonitor, PMHCallback
from pmh_lightning.errors import PMHError
from pmh_lightning.estimate import Estimated
from pmh_lightning.nuisance import Isotropic
from tests.sharding.support import FSDP1, HAS_GPUS, fsdp2, gathered, on_two_ranks, sharded_trainer
from tests.support import exact, fit, loader, rows, squared_distance, wobble


class Block(nn.Sequential):
    def __init__(self, inputs, dropout=0.0):
        super().__init__(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, 8), nn.Dropout(dropout))


class Model(L.LightningModule):
    """``root`` says where the outermost unit is: around the blocks, around all layers, or nowhere."""

    def __init__(self, root="backbone", dropout=0.0, **sharding):
        super().__init__()
        torch.manual_seed(1)
        self.network = nn.Sequential()
        self.network.backbone = nn.Sequential(Block(6, dropout), Block(8, dropout), nn.Linear(8, 8))
        self.network.head = nn.Linear(8, 3)
        self.root, self.sharding = root, sharding

    def configure_model(self):
        if self.device_mesh is not None:
            network = self.network
            outer = {"backbone": [network.backbone, network.head], "network": [network]}[self.root]
            for unit in (*network.backbone[:2], *outer):
                fully_shard(unit, mesh=self.device_mesh["data_parallel"], **self.sharding)

    def training_step(self, batch):
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


class ByHand(Model):
    def __init__(self, scheme, layer, every=1, task_mix=0.0):
        super().__init__()
        self.scheme, self.layer, self.every, self.task_mix = scheme, layer, every, task_mix

    def training_step(self, batch, batch_idx):
        x, y = batch
        if batch_idx % self.every:
            return super().training_step(batch)
        found = []
        with self.get_submodule(self.layer).register_forward_hook(lambda *call: found.append(call[-1])):
            clean, perturbed = (F.cross_entropy(self.network(z), y) for z in (x, wobble(x)))
        if self.scheme == "mixed":
            return perturbed + self.every * 0.7 * squared_distance(found[0].detach(), found[1])
        return torch.lerp(clean, perturbed, self.task_mix) + self.every * 0.7 * squared_distance(*found)


def by_hand(*args, trainer=None, **options):
    joined = DataLoader(loader().dataset, 8, sampler=DistributedSampler(range(32), 1, 0))
    return fit(ByHand(*args, **options), data=joined, **trainer or {}).state_dict()


def strategy_of(generation):
    return fsdp2() if generation == 2 else FSDP1(auto_wrap_policy={Block})


def trained(generation, model, *callbacks, ckpt_path=None, **options):
    trainer = sharded_trainer(strategy_of(generation), *callbacks, **options)
    torch.manual_seed(5)
    trainer.fit(model, loader(batch_size=4), ckpt_path=ckpt_path)
    return trainer


def assert_equal_to(expected, trainer):
    torch.testing.assert_close(gathered(trainer), dict(expected), atol=5e-6, rtol=0)


def _match_by_hand(generation, scheme, expected):
    layouts = [{"root": "backbone"}, {"root": "network"}, {"root": "network", "reshard_after_forward": True}]
    for layout in layouts if generation == 2 else [{}]:
        for layer, weights in expected.items():  # the second lies inside a unit
            assert_equal_to(weights, trained(generation, Model(**layout), exact(scheme, layers=layer)))
    if generation == 2:
        assert_equal_to(expected["network.backbone"], trained(2, Model("network"), exact(scheme)))
        found = trained(2, Model("network"), exact(scheme, encoder="network.backbone"))
        assert_equal_to(expected["network.backbone"], found)


@pytest.mark.parametrize("generation", [2, 1])
@pytest.mark.parametrize("scheme", ["mixed", pytest.param("paired", marks=[pytest.mark.gpu] * HAS_GPUS)])
def test_sharded_training_equals_a_hand_written_penalty_in_one_process(generation, scheme):
    expected = {layer: by_hand(scheme, layer) for layer in ("network.backbone", "network.backbone.1.1")}
    on_two_ranks(_match_by_hand, generation, scheme, expected)


def _match_in_other_settings(generation, in_turns, mixing):
    layers = "network.backbone"
    options = {"max_epochs": 1, "accumulate_grad_batches": 2}
    assert_equal_to(in_turns, trained(generation, Model(), exact(layers=layers, fraction=0.25), **options))
    assert_equal_to(mixing, trained(generation, Model(), exact("paired", layers=layers, task_mix=0.3)))


@pytest.mark.parametrize("generation", [2, 1])
def test_every_fourth_batch_accumulation_and_task_mix_work_on_a_sharded_model(generation):
    in_turns = by_hand("mixed", "network.backbone", 4, trainer={"max_epochs": 1, "accumulate_grad_batches": 2})
    on_two_ranks(_match_in_other_settings, generation, in_turns, by_hand("paired", "network.backbone", task_mix=0.3))


class Shares(L.Callback):
    """Checks that a block holds half of its weights whenever the other block runs, and after each step."""

    def __init__(self):
        self.checks = 0

    def on_train_start(self, trainer, module):
        self.first, second = module.network.backbone[:2]
        next(m for m in second.modules() if isinstance(m, nn.Tanh)).register_forward_pre_hook(self.check)

    def check(self, *args):
        held = torch.tensor(sum(getattr(p, "to_local", lambda p=p: p)().numel() for p in self.first.parameters()))
        assert held == (6 * 8 + 8 + 8 * 8 + 8) / 2
        self.checks += 1

    on_train_batch_start = on_train_batch_end = check


def _estimating():
    shifted = DataLoader(TensorDataset(rows(seed=3)[0] + torch.linspace(0, 2, 6)), 8)
    nuisance = Estimated("domains", target=shifted, rank=1)
    return PMHCallback(
        nuisance, layers="network.backbone.1", inject="network.backbone.0.0", fraction=0.5, seed=0, ramp=2
    )


def _keep_shares_and_resume(generation):
    saving, shares = ModelCheckpoint("saved", "{epoch}", save_top_k=-1), Shares()
    straight = trained(generation, Model(), first := _estimating(), saving, shares, enable_checkpointing=True)
    assert shares.checks > 16
    expected = gathered(straight)
    resumed = trained(generation, Model(), second := _estimating(), ckpt_path="saved/epoch=0.ckpt")
    torch.testing.assert_close(gathered(resumed), expected, atol=0, rtol=0)
    torch.testing.assert_close(second.estimate.basis, first.estimate.basis)
    plain = gathered(trained(generation, Model()))
    assert not torch.allclose(plain["network.head.weight"], expected["network.head.weight"])
    silent = PMHCallback(Isotropic(0), layers="network.backbone.1.1", fraction=1, scheme="paired")
    with pytest.warns(match="exactly zero"):
        found = gathered(trained(generation, Model(dropout=0.3), silent))
    torch.testing.assert_close(found, gathered(trained(generation, Model(dropout=0.3))))


@pytest.mark.parametrize("generation", [2, 1])
def test_a_sharded_model_keeps_each_ranks_share_with_an_estimate_and_resumes(generation):
    on_two_ranks(_keep_shares_and_resume, generation)


def _refuse():
    cases = {
        "tensor parallelism.*data_parallel_size=2": (ModelParallelStrategy(), exact()),
        "GeometryMonitor does not support ModelParallelStrategy": (fsdp2(), GeometryMonitor()),
        "`penalty='jvp'` cannot be used with FSDP": (fsdp2(), exact(penalty="jvp")),
        "use_orig_params=True": (FSDP1(use_orig_params=False), exact()),
        "Pass the layer whose output is the features": (strategy_of(1), exact()),
    }
    for message, (strategy, callback) in cases.items():
        with pytest.raises(PMHError, match=message):
            sharded_trainer(strategy, callback).fit(Model(), loader())


def test_what_cannot_run_on_a_sharded_model_is_refused_with_the_way_out():
    on_two_ranks(_refuse)
