"""Direct preference optimisation of a small causal language model, whose weights two ranks share out."""

from pathlib import Path

import pytest
import torch

pytest.importorskip("peft")

from pmh_tasks.preference.data import PreferenceData
from pmh_tasks.preference.model import DPO
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.nn import functional as F

from pmh_lightning.cli import main
from tests.sharding.support import HAS_GPUS, fsdp2, gathered, on_two_ranks, sharded_trainer
from tests.support import exact, squared_distance, wobble
from tests.tasks.test_preference import SMALL, write
from tests.tasks.text_samples import write_language_model


class WithSGD(DPO):
    """Adam would magnify the rounding of gradients that are nearly zero."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__("lm", lora_rank=2, max_tokens=96)

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.1)


class ByHand(WithSGD):
    def training_step(self, batch):
        tokens = self.encode(batch[0])
        rewards, clean = self.rewards_and_features(tokens)
        with self.backbone.model.get_input_embeddings().register_forward_hook(lambda *call: wobble(call[-1])):
            perturbed = self.backbone(tokens)[0]
        chosen, rejected = rewards.chunk(2)
        return -F.logsigmoid(chosen - rejected).mean() + 0.7 * squared_distance(clean, perturbed)


def _match_by_hand():
    def trained(strategy, model, *callbacks):
        trainer = sharded_trainer(strategy, *callbacks, limit_val_batches=0)
        trainer.fit(model, PreferenceData("sample", batch_size=2))
        return trainer

    found = trained(fsdp2(), model := WithSGD(), exact("paired", layers="backbone"))
    held, whole = (sum(size(p) for p in model.parameters()) for size in (lambda p: p.to_local().numel(), torch.numel))
    assert held == pytest.approx(whole / 2, rel=0.01)
    expected = {name: x.cpu() for name, x in trained("ddp", ByHand()).lightning_module.state_dict().items()}
    assert min(x.abs().max() for x in expected.values()) > 1e-3  # half of LoRA's weights start at zero
    torch.testing.assert_close(gathered(found), expected, atol=1e-5, rtol=1e-4)


def test_sharded_dpo_equals_a_hand_written_penalty_on_the_whole_model():
    write(), write_language_model("Qwen2")
    on_two_ranks(_match_by_hand)


def _fit_twice(task, in_folders):
    options = [
        *f"fit {task} {SMALL} --trainer.max_epochs=2 --trainer.devices=2 --trainer.logger=false".split(),
        f"--trainer.accelerator={'cuda' if HAS_GPUS else 'cpu'}",
        "--trainer.strategy=ModelParallelStrategy",
        "--trainer.strategy.data_parallel_size=2",
        "--trainer.strategy.tensor_parallel_size=1",
        f"--trainer.strategy.save_distributed_checkpoint={in_folders}",
        "--trainer.callbacks+=ModelCheckpoint",
        "--trainer.callbacks.filename={epoch}",
        "--trainer.callbacks.save_top_k=-1",
    ]
    with pytest.warns(match="Preflight"):  # so few pairs give no sound estimate
        main([*options, "--trainer.callbacks.dirpath=straight"])
    main([*options, "--trainer.callbacks.dirpath=resumed", "--ckpt_path=straight/epoch=0.ckpt"])


def _weights(path):
    if Path(path).is_dir():
        dcp_to_torch_save(path, path := "joined.pt")
    return torch.load(path, weights_only=True)["state_dict"]


@pytest.mark.parametrize(("task", "in_folders"), [("dpo", "true"), ("reward", "false")])
def test_the_command_estimates_trains_and_resumes_a_sharded_model(task, in_folders):
    write(), write_language_model("Qwen2")
    on_two_ranks(_fit_twice, task, in_folders)
    first, straight, resumed = map(_weights, ("straight/epoch=0.ckpt", "straight/epoch=1.ckpt", "resumed/epoch=1.ckpt"))
    torch.testing.assert_close(resumed, straight)
    assert not any(torch.equal(first[name], straight[name]) for name in straight if "lora_B" in name)
